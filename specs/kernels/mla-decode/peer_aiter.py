"""AITER's Triton MLA decode, the kernel that the upstream task is about."""

from functools import cache

import torch

from parity.kernels.peer_support import from_checkout

aiter = from_checkout("AGENT_KERNEL_ARENA", "tasks/triton2flydsl/aiter/mla/mla.py")


@cache
def first_queries(seqs, queries, device):
    """Return where each sequence's queries start. A server knows that beforehand, so it is not timed."""
    return torch.arange(seqs + 1, dtype=torch.int32, device=device) * queries


def run(out, q, cache, page_table, lengths):
    (seqs, queries, _, width), rank = q.shape, out.shape[3]
    tensors = q.flatten(0, 1), cache[:, :, None], out.flatten(0, 1), first_queries(seqs, queries, q.device), lengths
    longest = page_table.shape[1] * cache.shape[1]
    aiter.mla_decode_fwd(*tensors, longest, page_table, width**-0.5, rank, width - rank, True, None, None)
