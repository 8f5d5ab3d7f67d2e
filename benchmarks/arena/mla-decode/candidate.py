"""AITER's MLA decode, which takes the queries of all sequences in one row."""

from functools import cache as remembered

import torch
from tasks.triton2flydsl.aiter.mla.mla import mla_decode_fwd


@remembered
def query_starts(seqs, queries, device):
    return torch.arange(seqs + 1, dtype=torch.int32, device=device) * queries


def run(out, q, cache, page_table, lengths):
    seqs, queries, _, width = q.shape
    rank, longest = out.shape[3], page_table.shape[1] * cache.shape[1]
    tensors = q.flatten(0, 1), cache[:, :, None], out.flatten(0, 1), query_starts(seqs, queries, q.device), lengths
    mla_decode_fwd(
        *tensors, longest, page_table, width**-0.5, rank, width - rank, causal=True, q_descale=None, kv_descale=None
    )
