"""The compile gate's known-bad control: a tile far too large for the registers of one wave."""

import triton
import triton.language as tl


@triton.jit
def oversized(a, b, out, steps, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    rows, columns, ks = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, K)
    total = tl.zeros((M, N), tl.float32)
    for step in range(steps):
        left = tl.load(a + (step * M + rows) * K + ks[None, :])
        total = tl.dot(left, tl.load(b + (step * N + columns) * K + ks[:, None]), total)
    tl.store(out + rows * N + columns, total.to(tl.bfloat16))
