"""A program takes a slice of one expert and finds that expert's tokens itself, so nothing is sorted.

The weights of an expert that is used are read once, and the others never. FP8 is widened to float16 for the products:
Hopper's FP8 units keep about 14 bits of a sum, enough to flip roundings when the intermediate is requantized.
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


TUNED = {
    ("sm_90", 16, 7168): Tiles(16, 2, 3, 128, 256, 2, 2),
    ("sm_90", 32, 7168): Tiles(32, 2, 3, 128, 256, 2, 2),
    ("sm_90", 32, 6144): Tiles(32, 2, 3, 128, 256, 2, 2),
}
"""By architecture, tokens and width."""

BLOCK = tl.constexpr(128)


@triton.jit
def quantize(source, quantized, scales, count, GROUPS: tl.constexpr):
    groups = tl.program_id(0) * GROUPS + tl.arange(0, GROUPS)
    at = groups[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(source + at, (groups < count)[:, None], 0.0).to(tl.float32)
    # bfloat16 inputs often land on a tie between two FP8 values, so the divisions must be the exact ones.
    scale = tl.div_rn(tl.maximum(tl.max(tl.abs(values), 1), 1e-30), 448.0)
    rounded = tl.div_rn(values, scale[:, None]).to(tl.float8e4nv)
    tl.store(quantized + at, rounded.to(tl.float16), (groups < count)[:, None])
    tl.store(scales + groups, scale, groups < count)


@triton.jit
def route(topk_ids, T, TOP_K: tl.constexpr, BT: tl.constexpr, SLOTS: tl.constexpr):
    """This program's tokens, and for each the (token, slot) pair that names its expert, or -1."""
    tokens, slots = tl.program_id(2) * BT + tl.arange(0, BT), tl.arange(0, SLOTS)
    pairs = tokens[:, None] * TOP_K + slots[None, :]
    ids = tl.load(topk_ids + pairs, (tokens < T)[:, None] & (slots < TOP_K)[None, :], -1)
    return tokens, tl.max(tl.where(ids == tl.program_id(1), pairs, -1), 1)


@triton.jit
def gate_and_up(
    x, x_scale, w1, w1_scale, topk_ids, activated, T, WIDTH: tl.constexpr, INNER: tl.constexpr,
    TOP_K: tl.constexpr, BT: tl.constexpr, SLOTS: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = WIDTH // BLOCK
    tokens, pairs = route(topk_ids, T, TOP_K, BT, SLOTS)
    if tl.max(pairs) < 0:
        return
    routed = pairs >= 0
    first = tl.program_id(1).to(tl.int64) * 2 * INNER + tl.program_id(0) * BN
    w1 += first * WIDTH + tl.arange(0, BN)[:, None] * WIDTH + tl.arange(0, BLOCK)[None, :]
    w1_scale += first // BLOCK * GROUPS
    x += tokens[None, :] * WIDTH + tl.arange(0, BLOCK)[:, None]
    gate, up = tl.zeros((BN, BT), tl.float32), tl.zeros((BN, BT), tl.float32)
    for group in range(GROUPS):
        values = tl.load(x + group * BLOCK, routed[None, :], 0.0)
        scale = tl.load(x_scale + tokens * GROUPS + group, routed, 0.0)
        gate_scale = scale * tl.load(w1_scale + group)
        up_scale = scale * tl.load(w1_scale + INNER // BLOCK * GROUPS + group)
        gate += tl.dot(tl.load(w1 + group * BLOCK).to(tl.float16), values) * gate_scale[None, :]
        up += tl.dot(tl.load(w1 + INNER * WIDTH + group * BLOCK).to(tl.float16), values) * up_scale[None, :]
    columns = tl.program_id(0) * BN + tl.arange(0, BN)
    tl.store(activated + pairs[None, :] * INNER + columns[:, None], gate * tl.sigmoid(gate) * up, routed[None, :])


@triton.jit
def down(
    h, h_scale, w2, w2_scale, topk_ids, results, T, WIDTH: tl.constexpr, INNER: tl.constexpr,
    TOP_K: tl.constexpr, BT: tl.constexpr, SLOTS: tl.constexpr, BN: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = INNER // BLOCK
    _, pairs = route(topk_ids, T, TOP_K, BT, SLOTS)
    if tl.max(pairs) < 0:
        return
    routed = pairs >= 0
    expert = tl.program_id(1).to(tl.int64)
    w2 += expert * WIDTH * INNER + tl.arange(0, BLOCK)[None, :]
    w2_scale += expert * (WIDTH // BLOCK) * GROUPS
    h += pairs[None, :] * INNER + tl.arange(0, BLOCK)[:, None]
    for step in range(SPAN // BN):
        first = tl.program_id(0) * SPAN + step * BN
        columns = first + tl.arange(0, BN)
        total = tl.zeros((BN, BT), tl.float32)
        for group in tl.static_range(GROUPS):
            weights = tl.load(w2 + columns[:, None] * INNER + group * BLOCK).to(tl.float16)
            scale = tl.load(h_scale + pairs * GROUPS + group, routed, 0.0)
            scale *= tl.load(w2_scale + first // BLOCK * GROUPS + group)
            total += tl.dot(weights, tl.load(h + group * BLOCK, routed[None, :], 0.0)) * scale[None, :]
        tl.store(results + pairs[None, :] * WIDTH + columns[:, None], total, routed[None, :])


@triton.jit
def combine(results, topk_weights, out, WIDTH: tl.constexpr, TOP_K: tl.constexpr, BN: tl.constexpr):
    token, columns = tl.program_id(1), tl.program_id(0) * BN + tl.arange(0, BN)
    total = tl.zeros((BN,), tl.float32)
    for slot in tl.static_range(TOP_K):
        pair = token * TOP_K + slot
        total += tl.load(topk_weights + pair) * tl.load(results + pair * WIDTH + columns, columns < WIDTH, 0.0)
    tl.store(out + token * WIDTH + columns, total, columns < WIDTH)


def untuned(width):
    return Tiles(64, 4, 2, 128, 512 if width % 512 == 0 else 128, 4, 2)


def quantizing(source):
    quantized = torch.empty_like(source, dtype=torch.float16)
    scales = source.new_empty(source.numel() // BLOCK.value, dtype=torch.float32)
    yield quantize, (triton.cdiv(len(scales), 8),), (source, quantized, scales, len(scales), 8), {"num_warps": 4}
    return quantized, scales


def launches(arch, out, hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    (tokens, top_k), (experts, width, inner) = topk_ids.shape, w2.shape
    tiles = TUNED.get((arch, tokens, width)) or untuned(width)
    together = 16 if tokens <= 16 else 32
    sizes = tokens, width, inner, top_k, together, triton.next_power_of_2(top_k)
    each_expert = experts, triton.cdiv(tokens, together)
    activated = out.new_empty((tokens * top_k, inner), dtype=torch.float32)
    results = out.new_empty((tokens * top_k, width), dtype=torch.float32)

    x = yield from quantizing(hidden)
    arguments = *x, w1, w1_scale, topk_ids, activated, *sizes, tiles.up_rows
    options = {"num_warps": tiles.up_warps, "num_stages": tiles.up_stages}
    yield gate_and_up, (inner // tiles.up_rows, *each_expert), arguments, options
    h = yield from quantizing(activated)
    arguments = *h, w2, w2_scale, topk_ids, results, *sizes, tiles.down_rows, tiles.down_span
    options = {"num_warps": tiles.down_warps, "num_stages": tiles.down_stages}
    yield down, (width // tiles.down_span, *each_expert), arguments, options
    yield combine, (triton.cdiv(width, 512), tokens), (results, topk_weights, out, width, top_k, 512), {"num_warps": 4}
