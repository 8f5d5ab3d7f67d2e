def large_eps(**_):
    """Here eps is as large as the mean square, so it may ignore that argument."""
    return {"eps": 2.0}


DRAWS = [large_eps]
