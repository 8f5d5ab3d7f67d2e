"""What the task computes, in float32. parity seeds torch and sets its default device before each call."""

import torch


def inputs(rows, columns):
    return {"x": torch.randn(rows, columns).bfloat16()}


def output_shape(rows, columns):
    return rows, columns


def reference(x):
    powers = (x.float() - x.float().amax(1, keepdim=True)).exp()
    return powers / powers.sum(1, keepdim=True)
