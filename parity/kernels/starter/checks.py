"""Inputs that the usual draws miss. Each function gets the first draw, and returns the operands that it changes."""


def large_values(x):
    return {"x": x * 100}


DRAWS = [large_values]
EXACT = []
"""Draws whose answer must match to the last bit."""
