"""torch.compile of gathering the pages and attending with two batched products."""

import torch
from peer_sdpa import gathered

from parity.kernels.peer_support import autotuned


@autotuned
def attend(q, cache, page_table, lengths, rank):
    rows, keys, seen = gathered(q, cache, page_table, lengths)
    # Large scores lose too much in bfloat16.
    scores = torch.bmm(rows, keys.mT, out_dtype=torch.float32) if q.is_cuda else rows.float() @ keys.mT.float()
    weights = torch.where(seen, scores * q.shape[3] ** -0.5, -torch.inf).softmax(2).to(q.dtype)
    return torch.bmm(weights, keys[..., :rank]).view(*q.shape[:3], rank)


def run(out, q, cache, page_table, lengths):
    return attend(q, cache, page_table, lengths, out.shape[3])
