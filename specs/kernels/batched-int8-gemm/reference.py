"""out = (xq wq^T) sx sw, where each row of x and w is rounded to INT8 with the scale amax / 127."""

import torch


def inputs(batch, m, n, k):
    return {"x": torch.randn(batch, m, k).bfloat16(), "w": torch.randn(batch, n, k).bfloat16()}


def output_shape(batch, m, n, k):
    return batch, m, n


def quantize(rows):
    rows = rows.float()
    scale = rows.abs().amax(-1, keepdim=True) / 127
    return torch.where(scale > 0, rows / scale, 0).round(), scale


def reference(x, w):
    (xq, sx), (wq, sw) = quantize(x), quantize(w)
    return xq @ wq.mT * sx * sw.mT
