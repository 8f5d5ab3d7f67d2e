"""Building HIP source files: finding the compiler, running it, and calling the result as a candidate."""
