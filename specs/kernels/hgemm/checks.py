"""Sums of positive terms are so large that a relative tolerance hides missing terms and low precision."""

import torch


def signed(a, b):
    return {"a": torch.randn_like(a), "b": torch.randn_like(b)}


def wide_a(a, b):
    """Integers that need all of bfloat16's digits. Every partial sum is exact in float32, in any order."""
    return {"a": torch.randint_like(a, -255, 256), "b": torch.randint_like(b, -1, 2)}


def wide_b(a, b):
    return {"a": torch.randint_like(a, -1, 2), "b": torch.randint_like(b, -255, 256)}


DRAWS = [signed]
EXACT = [wide_a, wide_b]
