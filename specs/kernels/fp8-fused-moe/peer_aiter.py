"""AITER's grouped Triton GEMM with block scales, called twice. torch.compile does the steps between."""

import peer_compiled
import torch
import triton.language as tl

from parity.kernels.peer_support import autotuned, from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/moe_fused_gemm/moe_fused_gemm.py")
quantize, activate = autotuned(peer_compiled.quantize), autotuned(peer_compiled.activate)

# Its default tiles are narrower than a block of scales, and mostly padding when an expert has one or two tokens.
TILES = {"BLOCK_SIZE_M": 16, "BLOCK_SIZE_N": 64, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": 1, "num_stages": 4}


@autotuned
def combine(results):
    return results.sum(1).bfloat16()


def run(out, hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    routing = topk_weights, topk_ids, *aiter.moe_align_block_size(topk_ids, TILES["BLOCK_SIZE_M"], len(w1))
    options = {"compute_type": tl.float32, "use_fp8_w8a8": True, "block_shape": [128, 128], "config": TILES}
    projected, results = (out.new_empty((*topk_ids.shape, w.shape[1]), dtype=torch.float32) for w in (w1, w2))
    x, x_scale = quantize(hidden)
    aiter.fused_moe(x, w1, projected, x_scale, w1_scale, *routing, False, topk_ids.shape[1], **options)
    h, h_scale = activate(projected.flatten(0, 1))
    aiter.fused_moe(h, w2, results, h_scale, w2_scale, *routing, True, 1, **options)
    return combine(results)
