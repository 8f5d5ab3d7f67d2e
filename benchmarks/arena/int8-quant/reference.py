"""Each row is divided by its scale, amax / 127, and rounded."""

import torch


def inputs(tokens, width):
    return {"x": torch.randn(tokens, width).half()}


def output_shape(tokens, width):
    return {"quantized": (tokens, width), "scales": (tokens, 1)}


def reference(x):
    scales = x.float().abs().amax(1, keepdim=True) / 127
    return {"quantized": torch.where(x != 0, x / scales, 0).round().long(), "scales": scales}
