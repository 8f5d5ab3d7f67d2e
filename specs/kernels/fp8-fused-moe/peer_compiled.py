"""torch.compile, which fuses gathering, scaling and multiplying an expert's weights into one sum."""

import torch

from parity.kernels.peer_support import autotuned

BLOCK = 128


def quantize(rows):
    groups = rows.float().unflatten(1, (-1, BLOCK))
    # A compiled division in float32 is approximate, and would break the ties between FP8 values another way.
    scale = (groups.abs().amax(2).clamp(min=1e-30).double() / 448).float()
    return (groups.double() / scale[..., None]).float().to(torch.float8_e4m3fn).flatten(1), scale


def activate(projected):
    gate, up = projected.float().chunk(2, 1)
    return quantize(torch.nn.functional.silu(gate) * up)


def project(x, x_scale, w, w_scale, experts):
    """Return x[pair] w[experts[pair]]^T."""
    values = x.float().unflatten(1, (-1, BLOCK)) * x_scale[..., None]
    blocks = w[experts].float().unflatten(2, (-1, BLOCK)).unflatten(1, (-1, BLOCK))
    return (blocks * w_scale[experts][:, :, None, :, None] * values[:, None, None]).sum((3, 4)).flatten(1)


@autotuned
def layer(hidden, w1, w1_scale, w2, w2_scale, topk_ids, topk_weights):
    experts, top_k = topk_ids.flatten(), topk_ids.shape[1]
    x, x_scale = (one[:, None].expand(-1, top_k, -1).flatten(0, 1) for one in quantize(hidden))
    results = project(*activate(project(x, x_scale, w1, w1_scale, experts)), w2, w2_scale, experts)
    return (results.view(*topk_ids.shape, -1) * topk_weights[..., None]).sum(1).bfloat16()


def run(out, **inputs):
    return layer(**inputs)
