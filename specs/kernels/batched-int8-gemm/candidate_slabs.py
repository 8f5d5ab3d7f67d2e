"""K is cut into slabs, and neighbouring programs each hold one slab of the same rows of w in registers.

They exchange the rows' maxima through memory, and add up their products with atomics. A program whose neighbours do
not answer in time reads the whole rows itself, so no order of execution can hang it. One tile must span all of M.
"""

import torch
import triton
import triton.language as tl
from candidate_quantize import buffers_for, load_tile, quantizing, tile_maxima, tile_to_int8


@triton.jit
def whole_row_maxima(own, posted, w, w_rows, K: tl.constexpr, SLABS: tl.constexpr, TRIES: tl.constexpr):
    """Post this slab's maxima, and return the largest of all slabs. A post is the bits plus 1, so 0 means none."""
    BN: tl.constexpr = own.shape[0]
    posted += tl.arange(0, BN)
    tl.store(posted + tl.program_id(0) * BN, own.to(tl.int32, bitcast=True) + 1, cache_modifier=".cg")
    every = posted[None, :] + tl.arange(0, SLABS)[:, None] * BN
    seen, tries = tl.load(every, volatile=True), 0
    while (tl.min(seen) == 0) & (tries < TRIES):
        seen, tries = tl.load(every, volatile=True), tries + 1
    amax = (tl.max(seen, 0) - 1).to(tl.float32, bitcast=True)
    if tries == TRIES:
        amax = own
        for start in tl.range(0, K, 64, num_stages=1):
            amax = tl.maximum(amax, tile_maxima(load_tile(w + start, w_rows, K, 64)))
    return amax


@triton.jit
def prefetch(w, rows, K: tl.constexpr, BK: tl.constexpr):
    lines = w + rows[:, None] * K + tl.arange(0, BK // 64)[None, :] * 64
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def multiply_slab(
    xq, w, posted, sums, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr, TRIES: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    SLABS: tl.constexpr = K // BK
    tl.static_assert(SLABS * BK == K and M <= BM, "K must be a whole number of slabs, and one tile must span M")
    start, batch, rows = tl.program_id(0) * BK, tl.program_id(2), tl.arange(0, BM)
    w += batch.to(tl.int64) * N * K
    x_rows = batch * M + (rows if M == BM else tl.minimum(rows, M - 1))
    xs = tl.load(xq + x_rows[:, None] * K + start + tl.arange(0, BK)[None, :])
    for step in range(SPAN):
        index = tl.program_id(1) * SPAN + step
        columns = index * BN + tl.arange(0, BN)
        w_rows = tl.minimum(columns, N - 1)
        tile = load_tile(w + start, w_rows, K, BK)
        own = tile_maxima(tile)
        if OVERLAP:  # noqa: SIM102 (only this test is made at compile time)
            if step < SPAN - 1:
                prefetch(w + start, tl.minimum(columns + BN, N - 1), K, BK)
        place = posted + (batch * tl.num_programs(1) * SPAN + index) * SLABS * BN
        amax = whole_row_maxima(own, place, w, w_rows, K, SLABS, TRIES)
        wq = tile_to_int8(tile, amax)
        # The product is transposed because Hopper's fastest one wants at least 64 rows on the left.
        total = tl.dot(wq, xs.T, out_dtype=tl.int32).T
        result = total.to(tl.float32) * (amax * (1 / 127))[None, :]
        inside = None if M == BM and N % (BN * SPAN) == 0 else (rows < M)[:, None] & (columns < N)[None, :]
        tl.atomic_add(sums + x_rows[:, None] * N + columns[None, :], result, inside, sem="relaxed")


@triton.jit
def scale_rows(sums, sx, out, N: tl.constexpr, BN: tl.constexpr):
    row, columns = tl.program_id(0), tl.program_id(1) * BN + tl.arange(0, BN)
    at = row * N + columns
    tl.store(out + at, tl.load(sums + at, columns < N, 0.0) * tl.load(sx + row), columns < N)


def launches(tiles, options, out, x, w):
    (batch, m, k), n = x.shape, w.shape[1]
    xq, sx = buffers_for(x)
    yield quantizing(False, x, xq, sx)
    grid = k // tiles.k, triton.cdiv(n, tiles.n * tiles.span), batch
    # Both start as zeros, and one allocation saves a launch.
    sizes = out.numel(), grid[0] * grid[1] * batch * tiles.span * tiles.n
    sums, posted = out.new_zeros(sum(sizes), dtype=torch.float32).split(sizes)
    # The interpreter runs one program at a time, so waiting is no use there.
    sizes = m, n, k, tiles.m, tiles.n, tiles.k, tiles.span, 1 if out.is_cpu else 100, tiles.overlap
    yield multiply_slab, grid, (xq, w, posted.view(torch.int32), sums, *sizes), options
    yield scale_rows, (batch * m, triton.cdiv(n, 2048)), (sums, sx, out, n, 2048), {}
