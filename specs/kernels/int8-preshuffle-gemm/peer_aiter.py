"""AITER's Triton GEMM, with the tiles that it chooses itself. It needs w put back in rows."""

import torch

from parity.kernels.peer_support import from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/gemm_a8w8/gemm_a8w8.py")


def run(out, x, w, x_scale, w_scale):
    n, k = w.shape
    # Seen as complex128, a tile's row of 16 bytes moves as one element.
    rows = w.view(torch.complex128).view(n // 16, k // 16, 16).transpose(1, 2).contiguous().view(w.dtype).view(n, k)
    aiter.gemm_a8w8(x, rows, x_scale, w_scale, y=out)
