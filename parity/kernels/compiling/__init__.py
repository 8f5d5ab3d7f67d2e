"""Compiling Triton kernels for a GPU that is not here, and checking the code against that GPU's limits."""
