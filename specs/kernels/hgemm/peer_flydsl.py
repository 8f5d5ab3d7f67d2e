"""The FlyDSL kernel that the upstream task is about, with the tiles of its own test."""

import torch

from parity.errors import CannotRun
from parity.kernels.peer_support import from_checkout

if not torch.version.hip:
    raise CannotRun("FlyDSL runs only on AMD's cards.")
upstream = from_checkout("AGENT_KERNEL_ARENA", "tasks/torch2flydsl/hgemm_kernel/kernel.py")


def run(out, a, b):
    upstream.flydsl_hgemm(a, b, tile_n=64 if len(b) % 128 else 128, out=out)
