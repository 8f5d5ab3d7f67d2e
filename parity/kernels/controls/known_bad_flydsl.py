"""The compile gate's FlyDSL controls. Each kernel but `sound` must fail the check that it is named after."""

import flydsl.compiler as flyc
import flydsl.expr as fx
import torch
from flydsl.expr import gpu, range_constexpr, rocdl
from flydsl.expr.typing import T

HELD = 160
"""A block of 1,024 lanes leaves each lane 128 registers."""


@flyc.kernel
def sound(data: fx.Tensor):
    a = fx.Vector.filled(4, 1, fx.Int16)
    zero = fx.Vector.filled(4, 0.0, fx.Float32)
    data[0] = fx.Vector(rocdl.mfma_f32_16x16x16bf16_1k(T.f32x4, [a, a, zero, 0, 0, 0]))[0]


@flyc.kernel(known_block_size=[1024, 1, 1])
def spill(data: fx.Tensor):
    lane = fx.thread_idx.x
    held = [data[lane + 1024 * i] for i in range(HELD)]
    gpu.barrier()
    for i in range_constexpr(HELD):
        data[lane + 1024 * (HELD - 1 - i) + 1] = held[i]


@flyc.kernel
def no_matrix(data: fx.Tensor):
    data[0] = data[1] * data[2] + data[3] * data[4]


@flyc.kernel
def lds(data: fx.Tensor):
    data[0] = data[1]


@flyc.jit
def launch_each(data: fx.Tensor):
    sound(data).launch(grid=(1, 1, 1), block=(64, 1, 1))
    spill(data).launch(grid=(1, 1, 1), block=(1024, 1, 1))
    no_matrix(data).launch(grid=(1, 1, 1), block=(64, 1, 1))
    lds(data).launch(grid=(1, 1, 1), block=(64, 1, 1), smem=256 << 10)


def main():
    launch_each(torch.empty(1 << 20))
