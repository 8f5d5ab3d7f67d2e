"""Causes that can be read from a receipt and its oracle, without running a model."""
