"""A float32 Llama's forward pass in NumPy. With a tiny model, a step takes half of transformers' time."""

import numpy as np
import torch


def fits(model):
    config = model.config
    is_plain = config.model_type == "llama" and config.rope_parameters["rope_type"] == "default"
    return is_plain and model.dtype == torch.float32 and not (config.attention_bias or config.mlp_bias)


def next_logits(model, ids, cache):
    """Return the logits after `ids`, which follow what the dict `cache` holds. A change to the model shows at once."""
    body, config = model.model, model.config
    start, heads, size = cache.get("length", 0), config.num_key_value_heads, config.head_dim
    positions = np.arange(start, start + len(ids))
    angles = np.outer(positions.astype(np.float32), body.rotary_emb.inv_freq.numpy())
    cos, sin = np.cos(angles), np.sin(angles)
    cache["length"] = start + len(ids)
    mask = np.where(np.arange(cache["length"]) > positions[:, None], np.float32(-np.inf), np.float32(0))

    def by_head(x):
        return x.reshape(len(ids), heads, -1, size).transpose(1, 2, 0, 3)

    def rotated(x):
        first, second = x[..., : size // 2], x[..., size // 2 :]
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    x = _weight(body.embed_tokens)[ids]
    for number, layer in enumerate(body.layers):
        attention, mlp, normed = layer.self_attn, layer.mlp, _norm(x, layer.input_layernorm)
        query, key, value = (
            by_head(normed @ _weight(each).T) for each in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        new = np.stack([rotated(key), value])
        keys, values = cache[number] = np.concatenate([cache[number], new], -2) if start else new
        wanted = slice(-1 if layer is body.layers[-1] else 0, None)
        x, scores = x[wanted], rotated(query * size**-0.5)[..., wanted, :] @ keys.swapaxes(-1, -2)
        scores += mask[wanted]
        scores -= scores.max(-1, keepdims=True)
        weights = np.exp(scores, out=scores)
        attended = weights @ values / weights.sum(-1, keepdims=True)
        x = x + attended.transpose(2, 0, 1, 3).reshape(len(x), -1) @ _weight(attention.o_proj).T
        normed = _norm(x, layer.post_attention_layernorm)
        gate, up = normed @ _weight(mlp.gate_proj).T, normed @ _weight(mlp.up_proj).T
        x = x + (gate * (1 + np.tanh(gate / 2)) / 2 * up) @ _weight(mlp.down_proj).T
    return torch.from_numpy(_weight(model.lm_head) @ _norm(x[-1], body.norm))


def _weight(module):
    return module.weight.data.numpy()


def _norm(x, module):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + module.variance_epsilon) * _weight(module)
