"""A GEMM that reads the tiled weights in the order in which they lie, and sorts them into rows in registers."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


class Tiles(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    descriptors: bool = False
    """Whether tiles move by tensor descriptors, which Hopper hands to its copy engine."""


@triton.jit
def add_product(bits, tiled, xs):
    """Add w x^T to a sum that is held as the bits of int32 or float32.

    The product is transposed because Hopper takes only its left operand from registers. The casts make Triton wait for
    it. Triton 3.6 otherwise loads the next weights into registers that a running FP8 product is still reading.
    """
    SUM: tl.constexpr = tl.int32 if xs.dtype == tl.int8 else tl.float32
    BN: tl.constexpr = bits.shape[0]
    BK: tl.constexpr = xs.shape[1]
    ws = tiled.reshape(BN // 16, BK // 16, 16, 16).permute(0, 2, 1, 3).reshape(BN, BK)
    return tl.dot(ws, xs.T, bits.to(SUM, bitcast=True), out_dtype=SUM).to(tl.int32, bitcast=True)


@triton.jit
def scaled(bits, x_scales, w_scales, INTEGERS: tl.constexpr):
    return (bits.to(tl.float32, bitcast=not INTEGERS) * x_scales[None, :] * w_scales[:, None]).to(tl.bfloat16).T


@triton.jit
def multiply(
    x, w, out, x_scale, w_scale, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    # Sixteen rows of w make a strip, in which a step's bytes lie side by side.
    strips = tl.program_id(1) * (BN // 16) + tl.arange(0, BN // 16)
    ks, along = tl.arange(0, BK), tl.arange(0, BK * 16)
    # A tile that overhangs reads the last row or strip again, which is cheaper than a mask in the loop.
    x_rows, w_rows = tl.minimum(rows, M - 1), tl.minimum(columns, N - 1)
    # The scales are loaded first, so that nothing waits for them at the end.
    x_scales, w_scales = tl.load(x_scale + x_rows), tl.load(w_scale + w_rows)
    xs = x + x_rows[:, None] * K + ks[None, :]
    w += tl.minimum(strips, N // 16 - 1)[:, None] * 16 * K + along[None, :]
    bits = tl.zeros((BN, BM), tl.int32)
    for start in range(0, K, BK):
        if K % BK == 0:
            bits = add_product(bits, tl.load(w), tl.load(xs))
        else:
            tiled = tl.load(w, (along < (K - start) * 16)[None, :], 0.0)
            bits = add_product(bits, tiled, tl.load(xs, (ks < K - start)[None, :], 0.0))
        xs += BK
        w += BK * 16
    result = scaled(bits, x_scales, w_scales, x.dtype.element_ty == tl.int8)
    tl.store(out + rows[:, None] * N + columns[None, :], result, (rows < M)[:, None] & (columns < N)[None, :])


@triton.jit
def multiply_by_descriptors(
    x, w, out, x_scale, w_scale, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
):  # fmt: skip
    row, column = tl.program_id(0) * BM, tl.program_id(1) * BN
    rows, columns = row + tl.arange(0, BM), column + tl.arange(0, BN)
    x_scales, w_scales = tl.load(x_scale + rows, rows < M, 0.0), tl.load(w_scale + columns, columns < N, 0.0)
    bits = tl.zeros((BN, BM), tl.int32)
    for start in range(0, K, BK):
        bits = add_product(bits, w.load([column // 16, start // 8, 0]), x.load([row, start]))
    out.store([row, column], scaled(bits, x_scales, w_scales, x.dtype == tl.int8))


def choose_tiles(arch, integers, m, n):
    if arch != "sm_90":
        if m <= 16:
            return Tiles(16, 32, 256, 2, 2)
        return Tiles(64, 32, 128, 4, 2) if m <= 128 else Tiles(128, 128, 128, 8, 2)
    if m <= 16:
        return Tiles(16, 16, 256, 1, 5) if integers else Tiles(16, 32, 128, 2, 6)
    # Take the largest tile that still leaves work for each of the 132 processors.
    programs = triton.cdiv(m, 128) * triton.cdiv(n, 64)
    if m <= 64 or programs < 100:
        has_enough_tiles = m > 32 and triton.cdiv(m, 64) * triton.cdiv(n, 64) > (64 if integers else 132)
        return Tiles(64, 64, 256, 4, 5) if has_enough_tiles else Tiles(32, 64, 256, 4, 4)
    if programs < 512:
        return Tiles(128, 64, 128, 4, 3, True)
    if m <= 1024 and triton.cdiv(m, 128) % 2 == 0:
        return Tiles(256, 64, 128, 4, 3, True)
    return Tiles(128, 128, 128, 4, 4 if integers else 3, True)


def launches(arch, out, x, w, x_scale, w_scale):
    (m, k), n = x.shape, len(w)
    tiles = choose_tiles(arch, x.dtype == torch.int8, m, n)
    if tiles.descriptors:
        x = TensorDescriptor.from_tensor(x, [tiles.m, tiles.k])
        # The copy engine is fastest on lines of 128 bytes, so each strip is described as such lines.
        w = TensorDescriptor.from_tensor(w.view(n // 16, k // 8, 128), [tiles.n // 16, tiles.k // 8, 128])
        out = TensorDescriptor.from_tensor(out, [tiles.m, tiles.n])
    kernel = multiply_by_descriptors if tiles.descriptors else multiply
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n)
    arguments = x, w, out, x_scale, w_scale, m, n, k, tiles.m, tiles.n, tiles.k
    yield kernel, grid, arguments, {"num_warps": tiles.warps, "num_stages": tiles.stages}
