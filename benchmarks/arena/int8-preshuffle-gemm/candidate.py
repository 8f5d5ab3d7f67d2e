"""AITER's 8-bit product. It reads plain rows, so torch undoes the weights' tiling inside the timed call."""

import torch
from tasks.triton2flydsl.aiter.gemm_a8w8.gemm_a8w8 import gemm_a8w8


def run(out, x, w, x_scale, w_scale):
    n, k = w.shape
    # Seen as complex128, a tile's row of 16 bytes moves as one element.
    rows = w.view(torch.complex128).view(n // 16, k // 16, 16).transpose(1, 2).contiguous().view(w.dtype).view(n, k)
    gemm_a8w8(x, rows, x_scale, w_scale, y=out)
