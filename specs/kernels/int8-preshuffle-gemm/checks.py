"""The limit leaves room for a kernel that drops low bits."""

import torch


def integers(x, w, x_scale, w_scale):
    """Here the operands are whole numbers and the scales powers of two, so it may drop low bits.

    FP8's are small, since matrix units keep about 14 bits of an FP8 sum.
    """
    largest = 127 if x.dtype == torch.int8 else 4
    values = {
        name: torch.randint(-largest, largest + 1, like.shape).float().to(like.dtype)
        for name, like in (("x", x), ("w", w))
    }
    scales = {
        name: (1 << torch.randint(4, like.shape)) / 64 for name, like in (("x_scale", x_scale), ("w_scale", w_scale))
    }
    return values | scales


EXACT = [integers]
