"""summed = x + residual, and normed is the RMS norm of that sum as bfloat16 holds it."""

import torch


def inputs(rows, width):
    x, residual = torch.randn(2, rows, width).bfloat16()
    return {"x": x, "residual": residual, "weight": torch.randn(width).bfloat16(), "eps": 1e-5}


def output_shape(rows, width):
    return {"normed": (rows, width), "summed": (rows, width)}


def reference(x, residual, weight, eps):
    summed = x.float() + residual.float()
    kept = summed.bfloat16().float()
    return {"normed": kept * (kept.square().mean(1, keepdim=True) + eps).rsqrt() * weight.float(), "summed": summed}
