"""Random routing gives an expert few tokens, and no token is ever padding."""

import torch


def crowded_experts(topk_ids, w1, **_):
    """Here every token goes to the same experts, the last among them, so it may drop tokens for want of room."""
    order = torch.rand(topk_ids.shape).argsort(1)
    return {"topk_ids": (len(w1) - 1 - order).int()}


def zero_token(hidden, **_):
    """Here one token is all zeros, as padding is, so it may divide by its scale of zero."""
    hidden = hidden.clone()
    hidden[0] = 0
    return {"hidden": hidden}


DRAWS = [crowded_experts, zero_token]
