"""Each row is divided by its scale, amax / 448."""

import torch


def inputs(tokens, width):
    return {"x": torch.randn(tokens, width).bfloat16()}


def output_shape(tokens, width):
    return {"quantized": (tokens, width), "scales": (tokens,)}


def reference(x):
    scales = x.float().abs().amax(1) / 448
    return {"quantized": torch.where(x != 0, x / scales[:, None], 0), "scales": scales}
