"""Compiling Triton, HIP and FlyDSL kernels for a GPU that is not here, and checking them against its limits."""
