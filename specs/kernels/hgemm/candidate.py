"""Split-K GEMM. These outputs have too few tiles to fill a card, so K is shared out and the parts are added after."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    split: int
    warps: int
    stages: int
    overlap: bool = False
    """Start the second kernel while the first drains. Only Hopper and later can."""


TUNED = {
    ("sm_90", 64, 256, 5120): Tiles(64, 32, 64, 10, 4, 8, True),
    ("sm_90", 256, 256, 5120): Tiles(64, 32, 256, 4, 4, 4, True),
    ("sm_90", 512, 256, 5120): Tiles(64, 64, 128, 4, 4, 6, True),
    ("sm_90", 128, 3072, 1536): Tiles(64, 64, 128, 1, 4, 6, False),
    ("sm_90", 64, 2112, 7168): Tiles(64, 32, 128, 2, 4, 6, True),
}
"""By architecture, M, N and K."""


@triton.jit
def multiply(
    a, b, parts, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, SPLIT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    STEPS: tl.constexpr = (K + BK * SPLIT - 1) // (BK * SPLIT)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.program_id(2) * STEPS * BK + tl.arange(0, BK)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    a += tl.minimum(rows, M - 1)[:, None] * K + ks[None, :]
    b += tl.minimum(columns, N - 1)[None, :] * K + ks[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        if K % (BK * SPLIT) == 0:
            total = tl.dot(tl.load(a), tl.load(b), total)
        else:
            inside = ks < K - step * BK
            total = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), total)
        a += BK
        b += BK
    parts += (tl.program_id(2) * M + rows[:, None]) * N + columns[None, :]
    tl.store(parts, total, (rows < M)[:, None] & (columns < N)[None, :])


@triton.jit
def add_parts(parts, out, size, SPLIT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + part * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


def untuned(m, n, k):
    """Split K until there is a program for each of 256 compute units, or too little is left to share."""
    tiles = triton.cdiv(m, 64) * triton.cdiv(n, 64)
    return Tiles(64, 64, 128, max(1, min(256 // tiles, k // 512)), 4, 2)


def launches(arch, out, a, b):
    (m, k), n = a.shape, len(b)
    tiles = TUNED.get((arch, m, n, k)) or untuned(m, n, k)
    parts = out if tiles.split == 1 else out.new_empty((tiles.split, m, n), dtype=torch.float32)
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n), tiles.split
    arguments = a, b, parts, m, n, k, tiles.m, tiles.n, tiles.k, tiles.split, tiles.overlap
    yield multiply, grid, arguments, {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if tiles.split > 1:
        block = 128 if m * n <= 1 << 15 else 512
        options = {"num_warps": block // 128} | ({"launch_pdl": True} if tiles.overlap else {})
        yield add_parts, (triton.cdiv(m * n, block),), (parts, out, m * n, tiles.split, block, tiles.overlap), options
