"""The float32 reference model: capturing an oracle, its noise and its fingerprints, and injecting faults into it."""
