"""Checks a performance changelog against the configs that it describes."""
