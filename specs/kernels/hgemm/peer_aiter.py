"""AITER's Triton GEMM, with K split where the output has too few tiles to fill a card.

The catalogue's copy of the kernel can still split K, but lacks AITER's tuned tables and the step that adds the parts.
"""

import torch
import triton
import triton.language as tl

from parity.kernels.peer_support import from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/gemm_a16w16/gemm_a16w16.py")


@triton.jit
def add_parts(parts, out, size, SPLIT: tl.constexpr):
    at = tl.program_id(0) * 512 + tl.arange(0, 512)
    total = tl.zeros((512,), tl.float32)
    for part in tl.static_range(SPLIT):
        total += tl.load(parts + part * size + at, at < size, 0.0)
    tl.store(out + at, total, at < size)


def run(out, a, b):
    (m, k), n = a.shape, len(b)
    units = torch.cuda.get_device_properties(a.device).multi_processor_count
    settings = aiter._get_config(m, n, k) | {"num_stages": 3}
    if m <= 64 or triton.cdiv(m, 128) * triton.cdiv(n, 128) < units // 2:
        settings |= {"BLOCK_SIZE_M": min(64, settings["BLOCK_SIZE_M"]), "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128}
        settings["num_stages"] = 4
    tiles = triton.cdiv(m, settings["BLOCK_SIZE_M"]) * triton.cdiv(n, settings["BLOCK_SIZE_N"])
    span = 128 * triton.cdiv(k, 128 * max(1, min(units // tiles, k // 512)))
    split = triton.cdiv(k, span)
    settings |= {"NUM_KSPLIT": split, "SPLITK_BLOCK_SIZE": span}
    parts = out[None] if split == 1 else out.new_empty((split, m, n), dtype=torch.float32)
    arguments = a, b, None, parts, m, n, k, *a.stride(), *b.T.stride(), *parts.stride()
    plain = {"activation": "", "use_activation": False, "ADD_BIAS": False, "SKIP_REDUCE": False}
    aiter._gemm_a16_w16_kernel[(split * tiles,)](*arguments, **plain, **settings)
    if split > 1:
        add_parts[(triton.cdiv(m * n, 512),)](parts, out, m * n, split)
