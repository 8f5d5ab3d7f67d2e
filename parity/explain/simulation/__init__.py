"""Causes that are found by injecting faults into the reference until it has the engine's error."""
