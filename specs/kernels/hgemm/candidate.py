"""A tiled GEMM. Where the output has too few tiles to fill the card, K is shared out and the parts are added after."""

from functools import cache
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
    split: int = 1


HOPPER_TILES = [
    Tiles(16, 32, 256, 2, 4, True),
    Tiles(16, 64, 128, 4, 6, True),
    Tiles(16, 128, 128, 4, 4, True),
    Tiles(64, 32, 64, 4, 8, False),
    Tiles(64, 32, 256, 4, 4, True),
    Tiles(64, 64, 128, 4, 6, True),
    Tiles(64, 128, 64, 4, 4, True),
    Tiles(64, 128, 128, 4, 4, True),
    Tiles(128, 64, 64, 4, 4, True),
    Tiles(128, 64, 128, 4, 4, True),
    Tiles(128, 128, 64, 4, 3, True),
    Tiles(128, 256, 64, 8, 4, True),
]


@triton.jit
def store_part(parts, total, rows, columns, M, N):
    parts += (tl.program_id(2) * M + rows[:, None]).to(tl.int64) * N + columns[None, :]
    tl.store(parts, total, (rows < M)[:, None] & (columns < N)[None, :])


# N and K come in units, so that one compiled kernel serves every shape and still knows how its rows are aligned.
@triton.jit(do_not_specialize=["M", "n_units", "k_units", "steps"])
def multiply(
    a, b, parts, M, n_units, k_units, steps,
    UNIT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, EVEN: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    N, K = n_units * UNIT, k_units * UNIT
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    columns = tl.program_id(1) * BN + tl.arange(0, BN)
    ks = tl.program_id(2) * steps * BK + tl.arange(0, BK)
    # A tile that overhangs reads the last row again, which is cheaper than a mask in the loop.
    a += tl.minimum(rows, M - 1)[:, None].to(tl.int64) * K + ks[None, :]
    b += tl.minimum(columns, N - 1)[None, :].to(tl.int64) * K + ks[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(steps):
        if EVEN:
            total = tl.dot(tl.load(a), tl.load(b), total)
        else:
            inside = ks < K - step * BK
            total = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), total)
        a += BK
        b += BK
    store_part(parts, total, rows, columns, M, N)


@triton.jit(do_not_specialize=["M", "n_units", "steps"])
def multiply_by_descriptors(
    a, b, parts, M, n_units, steps,
    UNIT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
    # The programs that run together take a square of tiles, which then share their operands in the cache.
    column, row = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 8)
    row, column, first = row * BM, column * BN, tl.program_id(2) * steps
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(first, first + steps):
        total = tl.dot(a.load([row, step * BK]), b.load([column, step * BK]).T, total)
    if OVERLAP:
        store_part(parts, total, row + tl.arange(0, BM), column + tl.arange(0, BN), M, n_units * UNIT)
    else:
        parts.store([row, column], total.to(tl.bfloat16))


@triton.jit
def add_parts(parts, out, size, SPLIT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    total = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + part * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


def estimated_microseconds(tiles, m, n, k):
    """A model of an H100's 132 processors. Its constants were fitted to `benchmarks/kernels_tune.py hgemm`."""
    turns = triton.cdiv(triton.cdiv(m, tiles.m) * triton.cdiv(n, tiles.n) * tiles.split, 132)
    at_once = 2 if (tiles.m + tiles.n) * tiles.k * tiles.stages * 4 <= 227 * 1024 else 1
    # A row that starts inside a line of the cache makes each load touch more lines.
    misalignment = 1 if k % 64 == 0 else 1.6 if k % 16 == 0 else 2
    loading = (tiles.m + tiles.n) * tiles.k * misalignment * 1.35e-5
    multiplying = max(tiles.m, 32) * tiles.n * tiles.k * 3.71e-7
    busy = turns * triton.cdiv(k, tiles.k * tiles.split) * max(loading, multiplying)
    busy += triton.cdiv(turns, at_once) * (1.52 + tiles.m * tiles.n * 5.5e-5)
    reading = (m + n) * k * 7.63e-7
    adding = 0.53 + tiles.split * m * n * 1.91e-6 if tiles.split > 1 else 0
    return (busy**3 + reading**3) ** (1 / 3) + adding


def suits(tiles, m, n, k):
    programs = triton.cdiv(m, tiles.m) * triton.cdiv(n, tiles.n) * tiles.split
    fits_the_rows = m <= 32 if tiles.m == 16 else tiles.m <= max(64, 2 * m)
    is_worth_splitting = tiles.split == 1 or (programs <= 280 and k >= 2 * tiles.k * tiles.split)
    # Plain loads start sooner than the copy engine, and lose to it in a long loop.
    return fits_the_rows and is_worth_splitting and (tiles.descriptors or k <= 8 * tiles.k * tiles.split)


@cache
def choose_tiles(arch, m, n, k):
    if arch == "sm_90" and n % 8 == k % 8 == 0:
        choices = (tiles._replace(split=split) for tiles in HOPPER_TILES for split in (1, 2, 3, 4, 6, 10, 16))
        suited = (tiles for tiles in choices if suits(tiles, m, n, k))
        return min(suited, key=lambda tiles: estimated_microseconds(tiles, m, n, k))
    # Split K until there is a program for each of 256 compute units, or too little is left to share.
    tiles = triton.cdiv(m, 64) * triton.cdiv(n, 64)
    return Tiles(64, 64, 128, 4, 2, split=max(1, min(256 // tiles, k // 512)))


def launches(arch, out, a, b):
    (m, k), n = a.shape, len(b)
    tiles = choose_tiles(arch, m, n, k)
    unit, steps = 1 if n % 8 or k % 8 else 8, triton.cdiv(k, tiles.k * tiles.split)
    # Hopper can start the second kernel while the first drains.
    overlap = arch == "sm_90" and tiles.split > 1
    parts = out if tiles.split == 1 else out.new_empty((tiles.split, m, n), dtype=torch.float32)
    grid = triton.cdiv(m, tiles.m), triton.cdiv(n, tiles.n), tiles.split
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    if tiles.descriptors and unit == 8 and not any(tensor.data_ptr() % 16 for tensor in (a, b, out)):
        a, b = TensorDescriptor.from_tensor(a, [tiles.m, tiles.k]), TensorDescriptor.from_tensor(b, [tiles.n, tiles.k])
        target = parts if overlap else TensorDescriptor.from_tensor(out, [tiles.m, tiles.n])
        yield multiply_by_descriptors, grid, (a, b, target, m, n // unit, steps, unit, *tiles[:3], overlap), options
    else:
        even = steps * tiles.k * tiles.split == k
        yield multiply, grid, (a, b, parts, m, n // unit, k // unit, steps, unit, *tiles[:3], even, overlap), options
    if tiles.split > 1:
        block = 128 if m * n <= 1 << 15 else 512
        options = {"num_warps": block // 128} | ({"launch_pdl": True} if overlap else {})
        yield add_parts, (triton.cdiv(m * n, block),), (parts, out, m * n, tiles.split, block, overlap), options
