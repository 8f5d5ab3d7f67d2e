"""A memory checker's controls: fill a tensor, and with `bug` one element more."""

import sys

import torch
import triton
import triton.language as tl


@triton.jit
def fill(out, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 1.0, at < count)


if __name__ == "__main__":
    out = torch.empty(100, device="cuda")
    fill[(1,)](out, len(out) + {"safe": 0, "bug": 1}[sys.argv[1]], 128)
    assert out.tolist() == [1] * len(out)
