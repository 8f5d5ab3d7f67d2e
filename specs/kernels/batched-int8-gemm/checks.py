"""On normal inputs INT8 moves the answer by little more than the limit, and all rows have much the same scale."""

import torch


def outliers(x, w):
    """One large value makes each row's steps coarse, so a kernel that does not quantize is far off."""
    x, w = x.clone(), w.clone()
    x[..., 0], w[..., 0] = 127, 0
    x[..., -1], w[..., -1] = 0, -127
    # The scale is now 1. How a tie rounds is not part of the contract.
    return {name: torch.where(rows.frac().abs() == 0.5, rows.trunc(), rows) for name, rows in (("x", x), ("w", w))}


def zero_rows(x, w):
    """Padding has a scale of zero, which must not become NaN."""
    x, w = x.clone(), w.clone()
    x[:, -1], w[:, 0] = 0, 0
    return {"x": x, "w": w}


def integers(x, w):
    """Rows that INT8 holds exactly, each with its own power of two for a scale."""

    def like(rows):
        values = torch.randint_like(rows, -63, 64)
        values[..., 0] = 127
        return values * (1 << torch.randint(4, (*rows.shape[:-1], 1)))

    return {"x": like(x), "w": like(w)}


DRAWS = [outliers, zero_rows]
EXACT = [integers]
