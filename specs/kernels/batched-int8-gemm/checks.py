"""On normal inputs INT8 moves the answer by little more than the limit, and all rows have much the same scale."""

import torch


def outliers(x, w):
    """Here one large value makes each row's steps coarse, so it may not quantize as the contract says."""
    x, w = x.clone(), w.clone()
    x[..., 0], w[..., 0] = 127, 0
    x[..., -1], w[..., -1] = 0, -127
    # The scale is now 1. How a tie rounds is not part of the contract.
    return {name: torch.where(rows.frac().abs() == 0.5, rows.trunc(), rows) for name, rows in (("x", x), ("w", w))}


def zero_rows(x, w):
    """Here some rows are all zeros, as padding is, so it may divide by their scale of zero."""
    x, w = x.clone(), w.clone()
    x[:, -1], w[:, 0] = 0, 0
    return {"x": x, "w": w}


def integers(x, w):
    """Here INT8 holds each row exactly, with a power of two for its scale, so it may lose bits or mix up scales."""

    def like(rows):
        values = torch.randint_like(rows, -63, 64)
        values[..., 0] = 127
        return values * (1 << torch.randint(4, (*rows.shape[:-1], 1)))

    return {"x": like(x), "w": like(w)}


DRAWS = [outliers, zero_rows]
EXACT = [integers]
