"""torch's fused attention on the gathered pages, with every head of every query as one more row."""

import torch


def gathered(q, cache, page_table, lengths):
    """Return the rows, the keys, and which keys each row sees."""
    seqs, queries, heads, width = q.shape
    keys = cache.index_select(0, page_table.flatten()).view(seqs, -1, width)
    last_seen = lengths[:, None] - queries + torch.arange(queries * heads, device=q.device) // heads
    return q.flatten(1, 2), keys, torch.arange(keys.shape[1], device=q.device) <= last_seen[..., None]


def run(out, q, cache, page_table, lengths):
    rows, keys, seen = (one[:, None] for one in gathered(q, cache, page_table, lengths))
    return torch.nn.functional.scaled_dot_product_attention(rows, keys, keys[..., : out.shape[3]], seen).reshape_as(out)
