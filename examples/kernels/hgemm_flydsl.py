"""A small FlyDSL candidate for the task hgemm: out = a b^T in bfloat16. It has been compiled, but has never run.

parity kernel compile hgemm --candidate examples/kernels/hgemm_flydsl.py --arch gfx950
parity kernel compile --source examples/kernels/hgemm_flydsl.py --arch gfx950 --matrix
parity kernel run hgemm --backend rocm --candidate examples/kernels/hgemm_flydsl.py
"""

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.expr import range_constexpr, rocdl
from flydsl.expr.typing import T

TILE = 16


def four_values(matrix, row, column):
    """The matrix instruction takes bfloat16 as 16-bit integers."""
    return fx.Vector.from_elements([matrix[row, column + i] for i in range(4)]).bitcast(fx.Int16)


@flyc.kernel
def multiply(out: fx.Tensor, a: fx.Tensor, b: fx.Tensor, m: fx.Int32, n: fx.Int32, k: fx.Int32):
    """One wave computes one 16 x 16 tile. K must be a multiple of 16."""
    line, group = fx.thread_idx.x % TILE, fx.thread_idx.x // TILE * 4
    top, column = fx.block_idx.x * TILE, fx.block_idx.y * TILE + line
    # A tile that overhangs reads the last row again.
    a_row, b_row = (top + line < m).select(top + line, m - 1), (column < n).select(column, n - 1)
    sums = fx.Vector.filled(4, 0.0, fx.Float32)
    for at in range(0, k, TILE):
        operands = [four_values(a, a_row, at + group), four_values(b, b_row, at + group), sums, 0, 0, 0]
        sums = fx.Vector(rocdl.mfma_f32_16x16x16bf16_1k(T.f32x4, operands))
    # A lane holds four rows of one column.
    for i in range_constexpr(4):
        if (top + group + i < m) & (column < n):
            out[top + group + i, column] = sums[i].to(fx.BFloat16)


@flyc.jit
def start(out: fx.Tensor, a: fx.Tensor, b: fx.Tensor, m: fx.Int32, n: fx.Int32, k: fx.Int32, stream: fx.Stream):
    grid = ((m + TILE - 1) // TILE, (n + TILE - 1) // TILE, 1)
    multiply(out, a, b, m, n, k).launch(grid=grid, block=(64, 1, 1), stream=stream)


def run(out, a, b):
    start(out, a, b, len(a), len(b), a.shape[1], torch.cuda.current_stream())


def main():
    """For --source: one call, on tensors that hold no data."""
    run(*(torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((64, 256), (64, 512), (256, 512))))
