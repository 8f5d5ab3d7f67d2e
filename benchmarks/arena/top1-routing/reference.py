"""Each token's best expert and its score. Of equal scores the first wins."""

import torch


def inputs(tokens, width, experts):
    # Every sum of these is exact in float32, so that rounding never decides between two experts.
    x, w = torch.randint(-1, 2, (tokens, width)), torch.randint(-2, 3, (width, experts)) / 128
    return {"x": x.half(), "w": w.half()}


def output_shape(tokens, width, experts):
    return {"ids": (tokens, 1), "weights": (tokens, 1)}


def reference(x, w):
    best, ids = (x.float() @ w.float()).max(1, keepdim=True)
    return {"ids": ids, "weights": best.sigmoid()}
