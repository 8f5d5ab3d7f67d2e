"""out = a b^T, with inputs uniform on [0, 1)."""

import torch


def inputs(m, n, k):
    return {"a": torch.rand(m, k).bfloat16(), "b": torch.rand(n, k).bfloat16()}


def output_shape(m, n, k):
    return m, n


def reference(a, b):
    return a.float() @ b.float().T
