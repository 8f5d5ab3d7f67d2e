"""Sums of positive terms are so large that a relative tolerance hides missing terms and low precision."""

import torch


def signed(a, b):
    """Here the terms have both signs and cancel, so it may drop some terms or compute in too few bits."""
    return {"a": torch.randn_like(a), "b": torch.randn_like(b)}


def wide_a(a, b):
    """Here `a` holds integers that need all of bfloat16's digits, so it may round `a` or add in less than float32.

    Every partial sum is exact in float32, in any order.
    """
    return {"a": torch.randint_like(a, -255, 256), "b": torch.randint_like(b, -1, 2)}


def wide_b(a, b):
    """Here `b` holds integers that need all of bfloat16's digits, so it may round `b` or add in less than float32."""
    return {"a": torch.randint_like(a, -1, 2), "b": torch.randint_like(b, -255, 256)}


DRAWS = [signed]
EXACT = [wide_a, wide_b]
