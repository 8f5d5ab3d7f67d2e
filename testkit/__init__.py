"""Models, engines and workspaces that the tests and the benchmarks share."""
