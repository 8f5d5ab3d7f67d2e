"""The vendor's block-scaled GEMM. torch has no grouped one, so every row meets every expert."""

import torch
from peer_compiled import BLOCK, activate, quantize


def project(x, x_scale, w, w_scale, rows, experts):
    """Return x[rows[pair]] w[experts[pair]]^T."""
    w_scale = w_scale.flatten(0, 1).T
    # The library takes scales by block only for a multiple of four blocks along K. Otherwise each row needs its own.
    w_scale = w_scale.repeat_interleave(BLOCK, 1).contiguous() if len(w_scale) % 4 else w_scale
    every = torch._scaled_mm(x, w.flatten(0, 1).T, x_scale.T.contiguous().T, w_scale, out_dtype=torch.bfloat16)
    return every.view(len(x), len(w), -1)[rows, experts]


def run(out, hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    experts, pairs = topk_ids.flatten(), torch.arange(topk_ids.numel(), device=out.device)
    projected = project(*quantize(hidden), w1, w1_scale, pairs // topk_ids.shape[1], experts)
    results = project(*activate(projected), w2, w2_scale, pairs, experts)
    out.copy_((results.view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1))
