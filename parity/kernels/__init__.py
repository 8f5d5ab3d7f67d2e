"""Kernel tasks: running each role in a process of its own, judging it, and comparing timings."""
