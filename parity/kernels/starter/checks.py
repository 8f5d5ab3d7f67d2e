"""Inputs that the usual draws miss. Each function gets the first draw, and returns the operands that it changes.

A kernel that fails only here is shown the function's docstring, so say there what such a kernel may be doing.
"""


def large_values(x):
    """Here the values are large, so it may not take off each row's largest one before exp."""
    return {"x": x * 100}


DRAWS = [large_values]
EXACT = []
"""Draws whose answer must match to the last bit."""
