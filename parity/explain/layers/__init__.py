"""Comparing an engine's hidden states with those of the reference, to find the first block that is wrong."""
