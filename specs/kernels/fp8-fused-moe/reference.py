"""out = sum over a token's experts of weight x W2 requantize(silu(gate) up).

Scales are amax / 448, for each 1x128 group of activations and each 128x128 block of weights. The first half of an
expert's w1 is its gate.
"""

import torch

FP8, BLOCK = torch.float8_e4m3fn, 128


def quantize(values, dims):
    amax = values.abs().amax(dims, keepdim=True).clamp(min=1e-30)
    # On a GPU, dividing by a plain number multiplies by its reciprocal, which breaks rounding ties another way.
    scale = amax / torch.full_like(amax, 448)
    return (values / scale).to(FP8), scale


def weights(experts, rows, columns):
    blocks = torch.empty(experts, rows // BLOCK, BLOCK, columns // BLOCK, BLOCK, dtype=FP8)
    scales = torch.empty(experts, rows // BLOCK, 1, columns // BLOCK, 1)
    for some, their_scales in zip(blocks.split(32), scales.split(32), strict=True):
        some[:], their_scales[:] = quantize(torch.randn(some.shape) / 10, (2, 4))
    return blocks.view(experts, rows, columns), scales.squeeze((2, 4))


def inputs(tokens, width, inner, experts, top_k):
    (w1, w1_scale), (w2, w2_scale) = weights(experts, 2 * inner, width), weights(experts, width, inner)
    scores, ids = torch.randn(tokens, experts).softmax(1).sort(dim=1, descending=True, stable=True)
    return {
        "hidden": torch.randn(tokens, width).bfloat16(),
        "w1": w1,
        "w1_scale": w1_scale,
        "w2": w2,
        "w2_scale": w2_scale,
        "topk_ids": ids[:, :top_k].int(),
        "topk_weights": scores[:, :top_k] / scores[:, :top_k].sum(1, keepdim=True),
    }


def output_shape(tokens, width, inner, experts, top_k):
    return tokens, width


def through_fp8(rows):
    values, scale = quantize(rows.float().unflatten(1, (-1, BLOCK)), 2)
    return (values.float() * scale).flatten(1)


def dequantized(w, scale):
    return (w.float().view(len(scale), BLOCK, -1, BLOCK) * scale[:, None, :, None]).view(w.shape)


def reference(hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    plan = {}
    for pair, expert in enumerate(topk_ids.flatten().tolist()):
        plan.setdefault(expert, []).append(pair)
    x = through_fp8(hidden).repeat_interleave(topk_ids.shape[1], 0)
    results = torch.zeros_like(x)
    for expert, pairs in plan.items():
        pairs = torch.tensor(pairs)
        gate, up = (x[pairs] @ dequantized(w1[expert], w1_scale[expert]).T).chunk(2, 1)
        results[pairs] = through_fp8(torch.nn.functional.silu(gate) * up) @ dequantized(w2[expert], w2_scale[expert]).T
    return (results.view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1)
