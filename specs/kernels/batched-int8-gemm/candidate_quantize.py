"""Rounding rows to INT8, either into memory or on their way into a product."""

import torch
import triton
import triton.language as tl

ROWS_FIRST = tl.constexpr(triton.__version__.startswith("3.6."))
"""Whether the rows must be a load's first axis to be spread over the warps. Later versions take the second."""


@triton.jit
def to_int8(values, amax):
    # Adding 1.5 * 2^23 rounds to the nearest integer and leaves it in the low bits, with no conversion instruction.
    shifted = values.to(tl.float32) * (127.0 / tl.maximum(amax, 1e-30)) + 12582912.0
    return shifted.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def load_tile(w, rows, K: tl.constexpr, BK: tl.constexpr):
    """Load BK columns of some rows in pieces of 64. That keeps a row within one warp, where its maximum is cheap."""
    along = tl.arange(0, BK // 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    if ROWS_FIRST:
        return tl.load(w + rows[:, None, None] * K + along[None, :, :], eviction_policy="evict_first")
    else:
        return tl.load(w + rows[None, :, None] * K + along[:, None, :], eviction_policy="evict_first").permute(1, 0, 2)


@triton.jit
def tile_maxima(tile):
    # Without their signs, floats sort as their bits do. Comparing those spares the registers for a widened copy.
    unsigned = tile.to(tl.uint16, bitcast=True).to(tl.uint32) << 17
    return (tl.max(tl.max(unsigned, 1), 1) >> 1).to(tl.float32, bitcast=True)


@triton.jit
def tile_to_int8(tile, amax):
    return to_int8(tile, amax[:, None, None]).reshape(tile.shape[0], tile.shape[1] * tile.shape[2])


@triton.jit
def quantize_rows(source, quantized, scales, count, block, K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr):
    rows = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    at = rows[:, None] * K + tl.arange(0, BK)[None, :]
    inside = (rows < count)[:, None] & (tl.arange(0, BK) < K)[None, :]
    # The source is not needed again, and the product should find the result in the cache.
    values = tl.load(source + at, inside, 0.0, eviction_policy="evict_first").to(tl.float32)
    amax = tl.max(tl.abs(values), 1)
    tl.store(quantized + at, to_int8(values, amax[:, None]), inside, eviction_policy="evict_last")
    tl.store(scales + rows, tl.div_rn(amax, 127.0), rows < count)


@triton.jit
def quantize(
    x, xq, sx, x_count, w, wq, sw, w_count, K: tl.constexpr, ROWS: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr
):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    x_blocks = tl.cdiv(x_count, ROWS)
    if tl.program_id(0) < x_blocks:
        quantize_rows(x, xq, sx, x_count, tl.program_id(0), K, ROWS, BK)
    elif w is not None:
        quantize_rows(w, wq, sw, w_count, tl.program_id(0) - x_blocks, K, ROWS, BK)


def buffers_for(source):
    """Return room for a tensor's INT8 values and for the scale of each row."""
    return torch.empty_like(source, dtype=torch.int8), source.new_empty(source.shape[:2], dtype=torch.float32)


def quantizing(overlap, x, xq, sx, w=None, wq=None, sw=None):
    """Return the launch that quantizes x, and w too if it is given."""
    k = x.shape[2]
    width = triton.next_power_of_2(k)
    rows, x_count, w_count = max(1, 8192 // width), x.numel() // k, 0 if w is None else w.numel() // k
    grid = (triton.cdiv(x_count, rows) + triton.cdiv(w_count, rows),)
    return quantize, grid, (x, xq, sx, x_count, w, wq, sw, w_count, k, rows, width, overlap), {"num_warps": 4}
