"""The operations that write events: one module for each command, and `findings.py` for what a run records."""
