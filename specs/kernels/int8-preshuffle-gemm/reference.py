"""out = (x w^T) x_scale w_scale. Byte (n, k) of w lies at (n // 16) 16 K + (k // 16) 256 + (n % 16) 16 + k % 16."""

import torch


def quantized(count, k, dtype):
    rows = torch.randn(count, k)
    scale = rows.abs().amax(1) / {"int8": 127, "fp8": 448}[dtype]
    rows /= scale[:, None]
    return rows.round().to(torch.int8) if dtype == "int8" else rows.to(torch.float8_e4m3fn), scale


def places(n, k):
    rows, ks = torch.arange(n)[:, None], torch.arange(k)
    return rows // 16 * 16 * k + ks // 16 * 256 + rows % 16 * 16 + ks % 16


def inputs(dtype, m, n, k):
    (x, x_scale), (w, w_scale) = quantized(m, k, dtype), quantized(n, k, dtype)
    shuffled = torch.empty(n * k, dtype=torch.uint8)
    shuffled[places(n, k)] = w.view(torch.uint8)
    return {"x": x, "w": shuffled.view(w.dtype).view(n, k), "x_scale": x_scale, "w_scale": w_scale}


def output_shape(dtype, m, n, k):
    return m, n


def reference(x, w, x_scale, w_scale):
    return x.float() @ w.float().flatten()[places(*w.shape)].T * x_scale[:, None] * w_scale
