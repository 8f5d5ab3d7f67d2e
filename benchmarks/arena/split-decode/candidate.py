"""SGLang's decoding attention. The copy in the catalogue passes AMD's launch options on every card."""

from functools import cache

import torch
from tasks.triton2flydsl.sglang.decode_attention.decode_attention import decode_attention_fwd


@cache
def split_counts(seqs, splits, device):
    return torch.full((seqs,), splits, dtype=torch.int32, device=device)


def run(out, q, keys, values, starts, slots, scale, partial, partial_lse):
    splits = partial.shape[2]
    counts = split_counts(len(q), splits, q.device)
    decode_attention_fwd(q, keys, values, out, starts, slots, partial, partial_lse, counts, splits, scale, 1.0, 1.0)
