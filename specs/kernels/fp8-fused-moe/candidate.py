"""A program takes a slice of one expert and finds that expert's tokens itself, so nothing is sorted.

An expert's weights are read once for every few of its tokens, and never if it has none. FP8 is widened to float16 for
the products: Hopper's FP8 units keep about 14 bits of a sum, enough to flip roundings when the intermediate is
requantized.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


class Tiles(NamedTuple):
    up_rows: int
    up_warps: int
    up_stages: int
    down_rows: int
    down_span: int
    """How many of the output's columns one program writes, `down_rows` at a time."""
    down_warps: int
    down_stages: int
    tokens: int = 16
    """How many of an expert's tokens share one pass over its weights."""
    overlap: bool = False
    """Whether each kernel is launched while the one before still runs. Only Hopper and later can do that."""


BLOCK = tl.constexpr(128)


@triton.jit
def wait_for_earlier_kernels(OVERLAP: tl.constexpr):
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def quantize(source, quantized, scales, count, GROUPS: tl.constexpr, OVERLAP: tl.constexpr):
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    at = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    wait_for_earlier_kernels(OVERLAP)
    values = tl.load(source + at, (groups < count)[:, None], 0.0).to(tl.float32)
    # bfloat16 inputs often land on a tie between two FP8 values, so the divisions must be the exact ones.
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-30), 448.0)
    rounded = tl.div_rn(values, scale[:, None]).to(tl.float8e4nv)
    tl.store(quantized + at, rounded.to(tl.float16), (groups < count)[:, None])
    tl.store(scales + groups, scale, groups < count)


@triton.jit
def route(topk_ids, T, TOP_K: tl.constexpr, SLOTS: tl.constexpr, SEARCHED: tl.constexpr):
    """Return for each searched token the (token, slot) pair that names this program's expert, or -1."""
    tokens, slots = tl.program_id(2) * SEARCHED + tl.arange(0, SEARCHED), tl.arange(0, SLOTS)
    pairs = tokens[:, None] * TOP_K + slots[None, :]
    ids = tl.load(topk_ids + pairs, (tokens < T)[:, None] & (slots < TOP_K)[None, :], -1)
    return tl.max(tl.where(ids == tl.program_id(1), pairs, -1), 1)


@triton.jit
def compacted(found, skipped, BT: tl.constexpr):
    """Return the next BT of the pairs that `route` found, padded with -1."""
    places = tl.cumsum((found >= 0).to(tl.int32)) - 1 - skipped
    return tl.max(tl.where(places[None, :] == tl.arange(0, BT)[:, None], found[None, :], -1), 1)


@triton.jit
def gate_and_up(
    x, x_scale, w1, w1_scale, topk_ids, activated, T, WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr,
    BT: tl.constexpr, SLOTS: tl.constexpr, SEARCHED: tl.constexpr, OVERLAP: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = WIDTH // BLOCK
    found = route(topk_ids, T, TOP_K, SLOTS, SEARCHED)
    first = tl.program_id(1).to(tl.int64) * 2 * INNER + tl.program_id(0) * BN
    w1 += first * WIDTH + tl.arange(0, BN)[:, None] * WIDTH + tl.arange(0, BLOCK)[None, :]
    w1_scale += first // BLOCK * GROUPS
    for skipped in range(0, tl.sum((found >= 0).to(tl.int32)), BT):
        pairs = compacted(found, skipped, BT)
        routed, tokens = pairs >= 0, pairs // TOP_K
        xs = x + tokens[None, :] * WIDTH + tl.arange(0, BLOCK)[:, None]
        gate, up = tl.zeros((BN, BT), tl.float32), tl.zeros((BN, BT), tl.float32)
        wait_for_earlier_kernels(OVERLAP)
        for group in range(GROUPS):
            values = tl.load(xs + group * BLOCK, routed[None, :], 0.0)
            scale = tl.load(x_scale + tokens * GROUPS + group, routed, 0.0)
            gate_scale = scale * tl.load(w1_scale + group)
            up_scale = scale * tl.load(w1_scale + INNER // BLOCK * GROUPS + group)
            gate += tl.dot(tl.load(w1 + group * BLOCK).to(tl.float16), values) * gate_scale[None, :]
            up += tl.dot(tl.load(w1 + INNER * WIDTH + group * BLOCK).to(tl.float16), values) * up_scale[None, :]
        columns = tl.program_id(0) * BN + tl.arange(0, BN)
        tl.store(activated + pairs[None, :] * INNER + columns[:, None], gate * tl.sigmoid(gate) * up, routed[None, :])


@triton.jit
def down(
    h, h_scale, w2, w2_scale, topk_ids, results, T, WIDTH: tl.constexpr, INNER: tl.constexpr, TOP_K: tl.constexpr,
    BT: tl.constexpr, SLOTS: tl.constexpr, SEARCHED: tl.constexpr, OVERLAP: tl.constexpr, BN: tl.constexpr,
    SPAN: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = INNER // BLOCK
    found = route(topk_ids, T, TOP_K, SLOTS, SEARCHED)
    expert = tl.program_id(1).to(tl.int64)
    w2 += expert * WIDTH * INNER + tl.arange(0, BLOCK)[None, :]
    w2_scale += expert * (WIDTH // BLOCK) * GROUPS
    for skipped in range(0, tl.sum((found >= 0).to(tl.int32)), BT):
        pairs = compacted(found, skipped, BT)
        routed = pairs >= 0
        hs = h + pairs[None, :] * INNER + tl.arange(0, BLOCK)[:, None]
        wait_for_earlier_kernels(OVERLAP)
        for step in range(SPAN // BN):
            first = tl.program_id(0) * SPAN + step * BN
            columns = first + tl.arange(0, BN)
            total = tl.zeros((BN, BT), tl.float32)
            for group in tl.static_range(GROUPS):
                weights = tl.load(w2 + columns[:, None] * INNER + group * BLOCK).to(tl.float16)
                scale = tl.load(h_scale + pairs * GROUPS + group, routed, 0.0)
                scale *= tl.load(w2_scale + first // BLOCK * GROUPS + group)
                total += tl.dot(weights, tl.load(hs + group * BLOCK, routed[None, :], 0.0)) * scale[None, :]
            tl.store(results + pairs[None, :] * WIDTH + columns[:, None], total, routed[None, :])


@triton.jit
def combine(
    results, topk_weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BN: tl.constexpr, OVERLAP: tl.constexpr
):
    token, columns = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    wait_for_earlier_kernels(OVERLAP)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(topk_weights + pair) * tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def choose_tiles(arch, width, tokens_per_expert):
    if arch != "sm_90":
        return Tiles(64, 4, 2, 128, 512 if width % 512 == 0 else 128, 4, 2)
    span = 256 if width % 256 == 0 else 128
    # With a span of one tile `down` has no inner loop. Triton then pipelines the outer one, and loads before the wait.
    return Tiles(16, 2, 3, 128, span, 2, 2, 8 if tokens_per_expert <= 4 else 16, overlap=span > 128)


def quantizing(source, overlap, options):
    quantized = torch.empty_like(source, dtype=torch.float16)
    scales = source.new_empty(source.numel() // BLOCK.value, dtype=torch.float32)
    yield quantize, (triton.cdiv(len(scales), 8),), (source, quantized, scales, len(scales), 8, overlap), options
    return quantized, scales


def launches(arch, out, hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    (tokens, top_k), (experts, width, inner) = topk_ids.shape, w2.shape
    # One program searches this many tokens for those of its expert. A second program would read the weights again.
    searched = 32 if tokens <= 32 else 64
    tiles = choose_tiles(arch, width, min(tokens, searched) * top_k / experts)
    sizes = tokens, width, inner, top_k, tiles.tokens, triton.next_power_of_2(top_k), searched, tiles.overlap
    each_expert = experts, triton.cdiv(tokens, searched)
    activated = out.new_empty((tokens * top_k, inner), dtype=torch.float32)
    results = out.new_empty((tokens * top_k, width), dtype=torch.float32)
    early = {"launch_pdl": True} if tiles.overlap else {}

    x = yield from quantizing(hidden, tiles.overlap, {})
    arguments = *x, w1, w1_scale, topk_ids, activated, *sizes, tiles.up_rows
    options = early | {"num_warps": tiles.up_warps, "num_stages": tiles.up_stages}
    yield gate_and_up, (inner // tiles.up_rows, *each_expert), arguments, options
    h = yield from quantizing(activated, tiles.overlap, early)
    arguments = *h, w2, w2_scale, topk_ids, results, *sizes, tiles.down_rows, tiles.down_span
    options = early | {"num_warps": tiles.down_warps, "num_stages": tiles.down_stages}
    yield down, (width // tiles.down_span, *each_expert), arguments, options
    arguments = results, topk_weights, out, width, top_k, 512, tiles.overlap
    yield combine, (triton.cdiv(width, 512), tokens), arguments, early
