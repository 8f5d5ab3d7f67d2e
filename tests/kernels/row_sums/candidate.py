"""Launchers as they are written for one card: they ask about it, pass its options, and tune themselves."""

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

ARCH = triton.runtime.driver.active.get_current_target().arch


@triton.jit
def add_sums(x, total, BLOCK: tl.constexpr, WAY: tl.constexpr = ""):
    tl.static_assert(BLOCK <= 64)
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    if WAY == "false_assumption":
        tl.assume(row > 0)
    values = tl.load(x + row * 32 + columns, mask=columns < 32, other=0.0)
    if WAY == "libdevice":
        values = libdevice.copysign(values, values)
    tl.store(total + row, tl.load(total + row) + tl.sum(values))


def autotuned(*configs, **options):
    return triton.autotune([triton.Config(config) for config in configs], key=[], **options)(add_sums)


def tie(call, quantiles):
    """Every configuration is as fast as any other, so the first is chosen."""
    return [1.0] * len(quantiles)


TUNED = {
    "tuned": autotuned({"BLOCK": 128}, {"BLOCK": 32, "waves_per_eu": 2}, {"BLOCK": 64}, restore_value=["total"]),
    "wrong_configuration": autotuned({"BLOCK": 32}, {"BLOCK": 16}, do_bench=tie),
    "no_restore": autotuned({"BLOCK": 32}, {"BLOCK": 64}),
}


def run(x, total, way):
    assert torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count > 3
    with torch.cuda.device(x.device.index):
        if way in TUNED:
            TUNED[way][(3,)](x, total)
        elif way == "overrun":
            sums = torch.zeros(3, device=x.device)
            add_sums[(4,)](torch.cat([x, x[:1]]), sums, 32)
            total += sums
        elif way == "uninitialized":
            add_sums[(3,)](x, total, 32)
            # This stands for a read that is harmless for as long as the allocator hands back clean memory.
            total += (torch.empty(3, device=x.device).view(torch.int32) == 0x7FA5_7FA5) * 100
        else:
            add_sums[(3,)](x, total, 32, WAY=way, waves_per_eu=2, matrix_instr_nonkdim=16, kpack=1)
