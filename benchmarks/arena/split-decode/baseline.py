import torch


def run(out, q, keys, values, starts, slots, scale, partial, partial_lse):
    places = starts[:-1, None] + torch.arange(len(slots) // len(q), device=q.device)
    k, v = (cache[slots[places]].transpose(1, 2) for cache in (keys, values))
    seen = (places < starts[1:, None])[:, None, None]
    grouped = q.view(len(q), k.shape[1], -1, q.shape[2])
    return torch.nn.functional.scaled_dot_product_attention(grouped, k, v, seen, scale=scale).reshape(q.shape)
