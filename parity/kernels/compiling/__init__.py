"""Compiling Triton kernels for a card that is not here, and holding the code to that card's limits."""
