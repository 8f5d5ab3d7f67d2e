"""A program keeps its rows of x on the chip, and takes a few whole rows of w at a time. K must be the tile's width."""

import triton
import triton.language as tl
from candidate_quantize import buffers_for, load_tile, quantizing, tile_to_int8


@triton.jit
def multiply_whole_rows(
    xq, sx, w, out, M, N: tl.constexpr, K: tl.constexpr,
    BM: tl.constexpr, BN: tl.constexpr, SPAN: tl.constexpr, STAGES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    batch, rows = tl.program_id(2).to(tl.int64), tl.program_id(0) * BM + tl.arange(0, BM)
    x_rows = batch * M + tl.minimum(rows, M - 1)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    xs, x_scales = tl.load(xq + x_rows[:, None] * K + tl.arange(0, K)[None, :]), tl.load(sx + x_rows)
    for step in tl.range(SPAN, num_stages=STAGES):
        columns = (tl.program_id(1) * SPAN + step) * BN + tl.arange(0, BN)
        tile = load_tile(w, batch * N + tl.minimum(columns, N - 1), K, K)
        amax = tl.max(tl.max(tl.abs(tile.to(tl.float32)), 1), 1)
        total = tl.dot(xs, tile_to_int8(tile, amax).T, out_dtype=tl.int32)
        result = total.to(tl.float32) * x_scales[:, None] * tl.div_rn(amax, 127.0)[None, :]
        tl.store(out + x_rows[:, None] * N + columns[None, :], result, (rows < M)[:, None] & (columns < N)[None, :])


def launches(tiles, options, out, x, w):
    (batch, m, k), n = x.shape, w.shape[1]
    xq, sx = buffers_for(x)
    yield quantizing(tiles.overlap, x, xq, sx)
    span = min(tiles.span, triton.cdiv(n, tiles.n))
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n * span), batch
    arguments = xq, sx, w, out, m, n, k, tiles.m, tiles.n, span, tiles.stages, tiles.overlap
    yield multiply_whole_rows, grid, arguments, options | ({"launch_pdl": True} if tiles.overlap else {})
