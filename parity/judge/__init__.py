"""Turns a trace and a golden into a verdict. Pure NumPy: no files, no model."""
