def zero_token(x):
    """Here one token is all zeros, as padding is, so it may divide by its scale of zero."""
    x[0] = 0
    return {"x": x}


DRAWS = [zero_token]
