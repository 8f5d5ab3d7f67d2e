"""The FlyDSL kernel that the upstream task is about, with the tiles of its own test."""

import torch

from parity.errors import CannotRun
from parity.kernels.peer_support import from_checkout

if not torch.version.hip:
    raise CannotRun("FlyDSL runs only on AMD's cards.")
upstream = from_checkout("AGENT_KERNEL_ARENA", "tasks/torch2flydsl/gemm_a8w8_bpreshuffle_kernel/kernel.py")

TILES = {16: (16, 64, 256), 64: (32, 64, 256), 1024: (128, 128, 128)}
"""By M."""


def run(out, x, w, x_scale, w_scale):
    m, n, k = TILES.get(len(x), (128, 128, 256))
    upstream.flydsl_gemm_a8w8_bpreshuffle(
        x, w, x_scale[:, None], w_scale[:, None], tile_m=m, tile_n=n, tile_k=k, out=out
    )
