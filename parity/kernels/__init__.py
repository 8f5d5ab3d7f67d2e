"""Checking GPU kernels against a float32 reference, and timing them.

A task is a folder with a contract, a reference and two roles: the baseline and the candidate. Start at `run.measure`:
it makes a `plan`, runs each role in a process of its own (`roles`, `harness/`), `judge` gives the verdict, and `verify`
turns the report into what a receipt holds.
"""
