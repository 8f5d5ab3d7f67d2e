"""Causes that are found by running the engine or the reference again."""
