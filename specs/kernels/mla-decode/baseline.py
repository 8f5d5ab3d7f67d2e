"""Gather the pages, then attend with every head of every query as one more row."""

import torch


def run(out, q, cache, page_table, lengths):
    _, queries, heads, width = q.shape
    keys = cache.index_select(0, page_table.flatten()).view(len(q), -1, width)
    past_end = torch.arange(keys.shape[1], device=q.device) - lengths[:, None]
    unused = past_end >= 0
    keys.masked_fill_(unused[..., None], 0)
    rows = q.flatten(1, 2)
    scores = torch.bmm(rows, keys.mT, out_dtype=torch.float32) if q.is_cuda else rows.float() @ keys.mT.float()
    hidden = (
        unused[:, None] if queries == 1 else past_end[:, None] > torch.arange(-queries, 0, device=q.device)[:, None]
    )
    scores.view(len(q), queries, heads, -1).masked_fill_(hidden[:, :, None], -torch.inf)
    weights = scores.mul_(width**-0.5).softmax(2).to(q.dtype)
    torch.bmm(weights, keys[..., : out.shape[3]], out=out.flatten(1, 2))
