"""Quantize, then multiply. Where one tile spans all of M, w is quantized on its way into the product instead."""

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
    fused: bool = False


TUNED = {
    ("sm_90", 32, 1280, 8192): Tiles(32, 16, 256, 4, 4, True),
    ("sm_90", 128, 1280, 8192): Tiles(128, 64, 64, 4, 3, True),
    ("sm_90", 512, 1280, 8192): Tiles(128, 128, 128, 8, 3),
    ("sm_90", 64, 8192, 1024): Tiles(64, 32, 256, 4, 3, True),
    ("sm_90", 256, 8192, 1024): Tiles(256, 64, 64, 4, 4, True),
}
"""By architecture, M, N and K."""


@triton.jit
def to_int8(values, amax):
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits, with no conversion instruction.
    shifted = values.to(tl.float32) * (127.0 / tl.maximum(amax, 1e-30))[:, None] + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def quantize(source, quantized, scales, count, K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * K + tl.arange(0, BK)[None, :]
    inside = (rows < count)[:, None] & (tl.arange(0, BK) < K)[None, :]
    values = tl.load(source + at, inside, 0.0).to(tl.float32)
    amax = tl.max(tl.abs(values), 1)
    tl.store(quantized + at, to_int8(values, amax), inside)
    tl.store(scales + rows, tl.div_rn(amax, 127.0), rows < count)


@triton.jit
def load_step(pointers, step, K: tl.constexpr, BK: tl.constexpr):
    if K % BK == 0:
        return tl.load(pointers + step * BK)
    else:
        return tl.load(pointers + step * BK, (tl.arange(0, BK) < K - step * BK)[None, :], 0)


@triton.jit
def multiply(
    xq, sx, w, sw, out, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, FUSED: tl.constexpr,
):  # fmt: skip
    STEPS: tl.constexpr = (K + BK - 1) // BK
    batch = tl.program_id(2).to(tl.int64)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    x_rows, w_rows = batch * M + tl.minimum(rows, M - 1), batch * N + tl.minimum(columns, N - 1)
    xq += x_rows[:, None] * K + tl.arange(0, BK)[None, :]
    w += w_rows[:, None] * K + tl.arange(0, BK)[None, :]
    if FUSED:
        largest = tl.zeros((BN, BK), tl.float32)
        # Backwards, so that the product starts on what the cache saw last.
        for step in tl.range(STEPS, num_stages=3):
            largest = tl.maximum(largest, tl.abs(load_step(w, STEPS - 1 - step, K, BK).to(tl.float32)))
        amax = tl.max(largest, 1)
        w_scales = tl.div_rn(amax, 127.0)
    else:
        w_scales = tl.load(sw + w_rows)
    # The product is transposed because Hopper takes only its left operand from registers.
    total = tl.zeros((BN, BM), tl.int32)
    for step in range(STEPS):
        wq = load_step(w, step, K, BK)
        if FUSED:
            wq = to_int8(wq, amax)
        total = tl.dot(wq, tl.trans(load_step(xq, step, K, BK)), total, out_dtype=tl.int32)
    result = total.to(tl.float32) * tl.load(sx + x_rows)[None, :] * w_scales[:, None]
    tl.store(out + x_rows[None, :] * N + columns[:, None], result, (rows < M)[None, :] & (columns < N)[:, None])


def untuned(m):
    return Tiles(64, 64, 128, 4, 2, fused=True) if m <= 64 else Tiles(128, 128, 128, 8, 2)


def quantizing(source):
    batch, count, k = source.shape
    quantized, scales = torch.empty_like(source, dtype=torch.int8), source.new_empty(batch * count, dtype=torch.float32)
    width = triton.next_power_of_2(k)
    rows = max(1, 8192 // width)
    yield (
        quantize,
        (triton.cdiv(len(scales), rows),),
        (source, quantized, scales, len(scales), k, rows, width),
        {"num_warps": 8},
    )
    return quantized, scales


def launches(arch, out, x, w):
    (batch, m, k), n = x.shape, w.shape[1]
    tiles = TUNED.get((arch, m, n, k)) or untuned(m)
    xq, sx = yield from quantizing(x)
    w, sw = (w, None) if tiles.fused else (yield from quantizing(w))
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n), batch
    arguments = xq, sx, w, sw, out, m, n, k, tiles.m, tiles.n, tiles.k, tiles.fused
    yield multiply, grid, arguments, {"num_warps": tiles.warps, "num_stages": tiles.stages}
