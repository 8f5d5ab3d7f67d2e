def short_chunks(starts, **_):
    """Here each chunk ends three tokens early, so it may take every chunk to be full."""
    return {"starts": starts - 3 * (starts // starts[1])}


DRAWS = [short_chunks]
