"""AITER's batched INT8 product. It takes quantized operands, so torch quantizes them inside the timed call."""

import torch
from tasks.triton2flydsl.aiter.batched_gemm_a8w8.batched_gemm_a8w8 import batched_gemm_a8w8


def quantize(rows):
    scale = torch.linalg.vector_norm(rows, torch.inf, dim=-1, keepdim=True).float().clamp_(min=1e-30) / 127
    return (rows / scale).round_().to(torch.int8), scale


def run(out, x, w):
    (xq, x_scale), (wq, w_scale) = quantize(x), quantize(w)
    batched_gemm_a8w8(xq, wq, x_scale, w_scale, YQ=out)
