"""A GEMM that reads the tiled weights where they lie, 16 bytes at a time, and scales its result."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int


TUNED = {
    ("sm_90", "int8", 16, 5120, 1280): Tiles(16, 32, 256, 2, 3),
    ("sm_90", "int8", 64, 5120, 1280): Tiles(64, 64, 256, 4, 3),
    ("sm_90", "int8", 512, 5120, 1280): Tiles(256, 128, 128, 8, 4),
    ("sm_90", "int8", 2048, 5120, 1280): Tiles(256, 128, 128, 8, 4),
    ("sm_90", "int8", 1024, 8192, 1024): Tiles(256, 128, 128, 8, 4),
    ("sm_90", "fp8", 16, 5120, 1280): Tiles(16, 16, 256, 2, 3),
    ("sm_90", "fp8", 64, 5120, 1280): Tiles(64, 64, 256, 4, 3),
    ("sm_90", "fp8", 512, 5120, 1280): Tiles(256, 128, 128, 8, 4),
    ("sm_90", "fp8", 2048, 5120, 1280): Tiles(256, 128, 128, 8, 4),
    ("sm_90", "fp8", 1024, 8192, 1024): Tiles(256, 128, 128, 8, 4),
}
"""By architecture, dtype, M, N and K."""


@triton.jit
def multiply(
    x, w, x_scale, w_scale, out, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    SUM: tl.constexpr = tl.int32 if x.dtype.element_ty == tl.int8 else tl.float32
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    x_rows, w_rows = tl.minimum(rows, M - 1), tl.minimum(columns, N - 1)
    x += x_rows[:, None] * K + ks[None, :]
    w += (w_rows // 16 * 16 * K + w_rows % 16 * 16)[None, :] + (ks // 16 * 256 + ks % 16)[:, None]
    total = tl.zeros((BM, BN), SUM)
    for start in range(0, K, BK):
        if K % BK == 0:
            total = tl.dot(tl.load(x), tl.load(w), total, out_dtype=SUM)
        else:
            inside = ks < K - start
            total = tl.dot(tl.load(x, inside[None, :], 0.0), tl.load(w, inside[:, None], 0.0), total, out_dtype=SUM)
        x += BK
        w += BK * 16
    result = total.to(tl.float32) * tl.load(x_scale + x_rows)[:, None] * tl.load(w_scale + w_rows)[None, :]
    tl.store(out + rows[:, None] * N + columns[None, :], result, (rows < M)[:, None] & (columns < N)[None, :])


def untuned(m):
    if m <= 16:
        return Tiles(16, 32, 256, 2, 2)
    return Tiles(64, 32, 128, 4, 2) if m <= 128 else Tiles(128, 128, 128, 8, 2)


def launches(arch, out, x, w, x_scale, w_scale):
    (m, k), n = x.shape, len(w)
    tiles = TUNED.get((arch, "int8" if x.dtype == torch.int8 else "fp8", m, n, k)) or untuned(m)
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n)
    arguments = x, w, x_scale, w_scale, out, m, n, k, tiles.m, tiles.n, tiles.k
    yield multiply, grid, arguments, {"num_warps": tiles.warps, "num_stages": tiles.stages}
