"""Split each sequence's keys among programs, then merge their partial softmaxes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiles(NamedTuple):
    rows: int
    keys: int
    span: int
    """How many keys one split takes, `keys` at a time."""
    merged: int
    """How many columns one program of the merge writes."""
    overlap: bool = False
    """Whether the merge is launched while the splits still run. Only Hopper and later can do that."""


OPTIONS = {"num_warps": 4, "num_stages": 2}
ROPE = tl.constexpr(64)
# Stands in for minus infinity, whose difference from itself is NaN.
LOWEST = tl.constexpr(-1e30)


@triton.jit
def attend(
    q, cache, page_table, lengths, sums, tops, weights, PAGES,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr,
    BR: tl.constexpr, BK: tl.constexpr, SPAN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    ROWS: tl.constexpr = QUERIES * HEADS
    split, seq = tl.program_id(0), tl.program_id(2)
    rows, latent, rope = tl.program_id(1) * BR + tl.arange(0, BR), tl.arange(0, RANK), RANK + tl.arange(0, ROPE)
    q += (seq * ROWS + tl.minimum(rows, ROWS - 1))[:, None] * (RANK + ROPE)
    q_latent, q_rope = tl.load(q + latent[None, :]), tl.load(q + rope[None, :])
    length = tl.load(lengths + seq)
    last_seen = length - QUERIES + rows // HEADS
    top, weight, total = (
        tl.full((BR,), LOWEST, tl.float32),
        tl.zeros((BR,), tl.float32),
        tl.zeros((BR, RANK), tl.float32),
    )
    for step in range(SPAN // BK):
        keys = split * SPAN + step * BK + tl.arange(0, BK)
        # Masked by the table's size and not by the length, so that the two loads need not wait for each other.
        pages = tl.load(page_table + seq * PAGES + keys // PAGE, keys < PAGES * PAGE, 0)
        slots = cache + (pages.to(tl.int64) * PAGE + keys % PAGE)[:, None] * (RANK + ROPE)
        values = tl.load(slots + latent[None, :], (keys < length)[:, None], 0.0)
        k_rope = tl.load(slots + rope[None, :], (keys < length)[:, None], 0.0)
        scores = tl.dot(q_rope, tl.trans(k_rope), tl.dot(q_latent, tl.trans(values))) * SCALE
        scores = tl.where(keys[None, :] <= last_seen[:, None], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = tl.dot(shares.to(values.dtype), values, total * fade[:, None])
        top, weight = new_top, weight * fade + tl.sum(shares, 1)
    at = (seq * ROWS + rows) * tl.num_programs(0) + split
    tl.store(sums + at[:, None] * RANK + latent[None, :], total, (rows < ROWS)[:, None])
    tl.store(tops + at, top, rows < ROWS)
    tl.store(weights + at, weight, rows < ROWS)


@triton.jit
def merge(
    sums, tops, weights, out,
    SPLITS: tl.constexpr, RANK: tl.constexpr, BS: tl.constexpr, BC: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    row, columns = tl.program_id(0), tl.program_id(1) * BC + tl.arange(0, BC)
    at, real = row * SPLITS + tl.arange(0, BS), tl.arange(0, BS) < SPLITS
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    top, weight = tl.load(tops + at, real, LOWEST), tl.load(weights + at, real, 0.0)
    parts = tl.load(sums + at[:, None] * RANK + columns[None, :], real[:, None], 0.0)
    fade = tl.exp2(top - tl.max(top))
    tl.store(out + row * RANK + columns, tl.sum(parts * fade[:, None], 0) / tl.sum(weight * fade))


def choose_tiles(arch, seqs, rows, rank, longest):
    """At most 32 splits, so that the merge holds all of them at once."""
    if arch != "sm_90":
        return Tiles(16, 32, 32 * max(2, triton.cdiv(longest, 32 * 32)), min(rank, 128))
    # Split only until there are two programs for each of the 132 processors.
    keys, splits = 64 if rank > 256 else 32, max(1, min(32, 264 // (seqs * triton.cdiv(rows, 16))))
    return Tiles(16, keys, keys * triton.cdiv(longest, keys * splits), rank if seqs * rows >= 128 else 64, True)


def launches(arch, out, q, cache, page_table, lengths):
    (seqs, queries, heads, rank), page, pages = out.shape, cache.shape[1], page_table.shape[1]
    rows, longest = queries * heads, pages * page
    tiles = choose_tiles(arch, seqs, rows, rank, longest)
    splits = triton.cdiv(longest, tiles.span)
    sums = out.new_empty((seqs, rows, splits, rank), dtype=torch.float32)
    tops, weights = sums.new_empty(sums.shape[:3]), sums.new_empty(sums.shape[:3])
    scale = 1.4426950408889634 / q.shape[3] ** 0.5  # log2(e), since the kernel's powers are of 2
    sizes = pages, queries, heads, rank, page, scale, tiles.rows, tiles.keys, tiles.span, tiles.overlap
    grid = splits, triton.cdiv(rows, tiles.rows), seqs
    yield attend, grid, (q, cache, page_table, lengths, sums, tops, weights, *sizes), OPTIONS
    sizes = splits, rank, triton.next_power_of_2(splits), tiles.merged, tiles.overlap
    options = OPTIONS | ({"launch_pdl": True} if tiles.overlap else {})
    yield merge, (seqs * rows, rank // tiles.merged), (sums, tops, weights, out, *sizes), options
