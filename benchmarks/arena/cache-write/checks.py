def padding(slots, **_):
    """Here every other token has the slot -1, so it may write padding into the cache."""
    slots[::2] = -1
    return {"slots": slots}


DRAWS = [padding]
