def other_gain(**_):
    """Here the gain is not 2."""
    return {"gain": 3.0}


DRAWS = [other_gain]
