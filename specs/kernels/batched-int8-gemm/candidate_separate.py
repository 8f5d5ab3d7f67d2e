"""Quantize both operands into memory, and then multiply, a few matrices at a time.

Alternating between streams lets one launch use the memory while another uses the matrix units. Each stream reuses its
buffers, which then partly stay in the cache.
"""

from contextlib import nullcontext
from functools import cache

import torch
import triton
import triton.language as tl
from candidate_quantize import buffers_for, quantizing


@triton.jit
def multiply(
    xq, sx, wq, sw, out, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    batch, ks = tl.program_id(2).to(tl.int64), tl.arange(0, BK)
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    x_rows, w_rows = batch * M + tl.minimum(rows, M - 1), batch * N + tl.minimum(columns, N - 1)
    xq += x_rows[:, None] * K + ks[None, :]
    wq += w_rows[None, :] * K + ks[:, None]
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BM, BN), tl.int32)
    for start in range(0, K, BK):
        if K % BK == 0:
            xs, ws = tl.load(xq + start), tl.load(wq + start)
        else:
            inside = ks < K - start
            xs, ws = tl.load(xq + start, inside[None, :], 0), tl.load(wq + start, inside[:, None], 0)
        total = tl.dot(xs, ws, total, out_dtype=tl.int32)
    result = total.to(tl.float32) * tl.load(sx + x_rows)[:, None] * tl.load(sw + w_rows)[None, :]
    out += x_rows[:, None] * N + columns[None, :]
    tl.store(out, result, (rows < M)[:, None] & (columns < N)[None, :], eviction_policy="evict_first")


@cache
def side_streams(device, count):
    return [torch.cuda.Stream(device) for _ in range(count)]


def launches(tiles, options, out, x, w):
    (_, m, k), n = x.shape, w.shape[1]
    options |= {"launch_pdl": True} if tiles.overlap else {}
    parts = list(zip(out.split(tiles.span), x.split(tiles.span), w.split(tiles.span), strict=True))
    buffers = [(*buffers_for(x_part), *buffers_for(w_part)) for _, x_part, w_part in parts[: tiles.streams]]
    streams = side_streams(out.device, tiles.streams) if out.device.type == "cuda" and tiles.streams > 1 else []
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for index, (out_part, x_part, w_part) in enumerate(parts):
        xq, sx, wq, sw = buffers[index % tiles.streams]
        grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n), len(out_part)
        arguments = xq, sx, wq, sw, out_part, m, n, k, tiles.m, tiles.n, tiles.k, tiles.overlap
        with torch.cuda.stream(streams[index % tiles.streams]) if streams else nullcontext():
            yield quantizing(tiles.overlap, x_part, xq, sx, w_part, wq, sw)
            yield multiply, grid, arguments, options
    for stream in streams:
        torch.cuda.current_stream().wait_stream(stream)
