import torch


def inputs(rows, width):
    return {"x": torch.randn(rows, width).bfloat16()}


def output_shape(rows, width):
    return rows, width // 2


def reference(x):
    gate, up = x.float().chunk(2, 1)
    return gate * gate.sigmoid() * up
