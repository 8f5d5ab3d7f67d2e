"""Gather each token's experts and multiply in batches. Nothing waits for the host, so a graph can hold it.

Weights scaled in 16 bits would miss the gate. So FP8 is only widened, which is exact, and each block's sum is scaled.
"""

import torch

BLOCK = 128


def project(x, w, w_scale, experts):
    """x[pair] w[experts[pair]]^T, with x quantized on the way."""
    groups = x.float().unflatten(1, (-1, BLOCK))
    amax = groups.abs().amax(2, keepdim=True).clamp_(min=1e-30)
    x_scale = amax / torch.full_like(amax, 448)
    wide = torch.float16 if x.is_cuda else torch.float32
    xq = (groups / x_scale).to(w.dtype).to(wide)
    # One column for each block of K keeps the blocks' sums apart.
    columns = torch.diag_embed(xq.mT, dim1=1, dim2=3).flatten(1, 2)
    chosen = w.view(torch.complex128).index_select(0, experts).view(w.dtype).to(wide)
    sums = torch.bmm(chosen, columns, out_dtype=torch.float32) if x.is_cuda else torch.bmm(chosen, columns)
    scales = w_scale[experts] * x_scale.mT
    return (sums.unflatten(1, (-1, BLOCK)) * scales[:, :, None]).sum(3).flatten(1)


def run(out, hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    tokens, top_k = topk_ids.shape
    experts = topk_ids.flatten().long()
    x = hidden[:, None].expand(-1, top_k, -1).flatten(0, 1)
    gate, up = project(x, w1, w1_scale, experts).chunk(2, 1)
    results = project(torch.nn.functional.silu(gate) * up, w2, w2_scale, experts)
    out.copy_((results.view(tokens, top_k, -1) * topk_weights[..., None]).sum(1))
