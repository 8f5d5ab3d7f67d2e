"""A model's own eager attention, a block of queries at a time.

Each query's result is the same, but for the order of its sums. On a CPU this is tens of times as quick at thousands of
tokens, because the scores stay in its cache, hidden keys are skipped, and 16-bit products are summed in float32.
"""

import sys
from unittest.mock import patch

import torch
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from parity.reference.widening import Float32Accumulation

_SCORES = 2**19


def blocked_eager_attention():
    """Return a context manager within which eager attention runs in blocks."""
    return patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, eager=_attend)


def _attend(module, query, key, value, attention_mask, **named):
    own = sys.modules[type(module).__module__].eager_attention_forward
    batch, heads, length, _ = query.shape
    if attention_mask is None or length <= 128:
        return own(module, query, key, value, attention_mask, **named)
    step, parts = max(_SCORES // (batch * heads * key.shape[2]), 64), []
    for start in range(0, length, step):
        mask = attention_mask[:, :, start : start + step]
        seen = (mask.amax((0, 1, 2)) == 0).nonzero()
        keys = slice(seen[0], seen[-1] + 1) if len(seen) else slice(1)
        with Float32Accumulation():
            block = query[:, :, start : start + step], key[:, :, keys], value[:, :, keys], mask[..., keys]
            parts.append(own(module, *block, **named)[0])
    return torch.cat(parts, 1), None
