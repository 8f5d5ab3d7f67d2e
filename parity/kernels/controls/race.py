"""A race checker's controls: each thread reads another warp's cell of shared memory, with `bug` before any barrier.

Triton places its own barriers, so the race has to be written in PTX.
"""

import sys

import torch
import triton
import triton.language as tl

EXCHANGE = """{{
.shared .align 4 .b32 cells[128];
.reg .b32 first, own, other;
mov.u32 first, cells;
mad.lo.u32 own, $1, 4, first;
st.volatile.shared.b32 [own], $1;
{barrier}
xor.b32 other, $1, 32;
mad.lo.u32 other, other, 4, first;
ld.volatile.shared.b32 $0, [other];
}}"""


@triton.jit
def exchange(out, CODE: tl.constexpr):
    at = tl.arange(0, 128)
    tl.store(out + at, tl.inline_asm_elementwise(CODE, "=r,r", [at], tl.int32, is_pure=False, pack=1))


if __name__ == "__main__":
    barrier = {"safe": "bar.sync 0;", "bug": ""}[sys.argv[1]]
    out = torch.empty(128, dtype=torch.int32, device="cuda")
    exchange[(1,)](out, EXCHANGE.format(barrier=barrier), num_warps=4)
    assert out.tolist() == [thread ^ 32 for thread in range(128)] or not barrier
