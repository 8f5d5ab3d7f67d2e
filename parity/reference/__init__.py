"""The float32 reference model: capturing an oracle, its noise and its fingerprints, and planting faults in it."""
