"""Sequence i attends to the slots from slots[starts[i]] up to slots[starts[i + 1]], which are `length` at most."""

from itertools import pairwise

import torch

SPLITS = 8


def inputs(seqs, heads, kv_heads, width, length):
    keys, values = torch.randn(2, 2 * seqs * length, kv_heads, width).bfloat16()
    lengths = torch.randint(length // 2, length + 1, (seqs,))
    return {
        "q": torch.randn(seqs, heads, width).bfloat16(),
        "keys": keys,
        "values": values,
        "starts": torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int(),
        "slots": torch.randperm(len(keys))[: seqs * length].int(),
        "scale": width**-0.5,
        # A server allocates these once and never clears them.
        "partial": torch.full((seqs, heads, SPLITS, width), torch.nan),
        "partial_lse": torch.full((seqs, heads, SPLITS), torch.nan),
    }


def output_shape(seqs, heads, kv_heads, width, length):
    return seqs, heads, width


def reference(q, keys, values, starts, slots, scale):
    rows = []
    for query, (start, end) in zip(q.float(), pairwise(starts.tolist()), strict=True):
        k, v = (cache[slots[start:end]].float().transpose(0, 1) for cache in (keys, values))
        rows.append((query.view(len(k), -1, q.shape[2]) @ k.mT * scale).softmax(2) @ v)
    return torch.stack(rows).view_as(q)
