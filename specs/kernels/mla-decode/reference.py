"""out = softmax(q k^T / sqrt(rank + 64)) v, where one head of keys serves all and v is a key's first `rank` columns.

Of a sequence of length L with Tq queries, query i sees the keys up to L - Tq + i.
"""

import torch

ROPE = 64


def inputs(seqs, queries, heads, rank, page, length):
    # Half of the cache belongs to nobody, as in a server.
    used = seqs * -(-length // page)
    return {
        "q": torch.randn(seqs, queries, heads, rank + ROPE).bfloat16(),
        "cache": torch.randn(2 * used, page, rank + ROPE).bfloat16(),
        "page_table": torch.randperm(2 * used)[:used].view(seqs, -1).int(),
        "lengths": torch.full((seqs,), length, dtype=torch.int32),
    }


def output_shape(seqs, queries, heads, rank, page, length):
    return seqs, queries, heads, rank


def reference(q, cache, page_table, lengths):
    seqs, queries, heads, width = q.shape
    out = torch.empty(seqs, queries, heads, width - ROPE)
    for seq, length in enumerate(lengths.tolist()):
        keys = cache[page_table[seq].long()].flatten(0, 1).float()
        for query in range(queries):
            seen = keys[: length - queries + query + 1]
            out[seq, query] = (q[seq, query].float() @ seen.T / width**0.5).softmax(1) @ seen[:, :-ROPE]
    return out
