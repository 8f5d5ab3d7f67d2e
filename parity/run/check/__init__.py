"""`parity check`: from an engine and a model to a verdict and its cause, with no workspace. Start at `entry`."""
