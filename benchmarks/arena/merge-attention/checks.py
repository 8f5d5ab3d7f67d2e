import torch


def empty_prefix(prefix_lse, **_):
    """Here the first token's prefix has no keys and an lse of -inf, so it may subtract infinities."""
    prefix_lse[:, 0] = -torch.inf
    return {"prefix_lse": prefix_lse}


def large_lse(prefix_lse, suffix_lse, **_):
    """Here the sums are beyond float32, so it may not take off the larger lse before exp."""
    return {"prefix_lse": prefix_lse + 200, "suffix_lse": suffix_lse + 200}


DRAWS = [empty_prefix, large_lse]
