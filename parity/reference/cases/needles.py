"""Finding tokens that draw a model's attention from the far end of its sliding window.

One key among thousands moves the output by less than 16-bit rounding does, unless the query attends to it strongly.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parity.reference.patching import applied, on_attention

_SAMPLED_KEYS = 256


@dataclass(frozen=True, slots=True)
class Needles:
    """For one query, the best token to put just outside its window, and the best to put just inside."""

    outside: int
    inside: int
    strength: float
    """About how far the weaker of the two moves the attention's output."""


class _Reached(Exception):
    """Ends a forward pass at the first windowed attention, with its queries, keys, values and scale."""


def find_needles(
    model: Any, window: int, text: Sequence[int], queries: Sequence[int], candidates: Sequence[int]
) -> dict[int, Needles]:
    """Return the needles for each query that follows `text`. There are none if the attention cannot be read.

    Only the first windowed layer is asked, since its keys depend least on their context.
    """
    sampled = range(0, window, max(window // _SAMPLED_KEYS, 1))
    parts = [
        [(token, 0) for token in candidates],
        [(token, 1) for token in candidates],
        [(text[at - window], at) for at in sampled],
        [(token, window) for token in queries],
    ]
    ids, positions = torch.tensor([pair for part in parts for pair in part], device=model.device).T[:, None]
    if (inputs := _attention_inputs(model, ids, positions)) is None:
        return {}
    query, key, value, scale = inputs
    sizes, repeats = [len(part) for part in parts], len(query) // len(key)
    scores = query[:, -len(queries) :] @ key.repeat_interleave(repeats, 0).mT * scale
    outside, inside, usual, _ = scores.split(sizes, -1)
    rest = usual.logsumexp(-1, keepdim=True) + torch.tensor(window / len(sampled)).log()
    lengths = value[:, None, : len(candidates)].norm(dim=-1).repeat_interleave(repeats, 0)
    (far, far_at), (near, near_at) = (
        ((each - rest).sigmoid() * lengths).norm(dim=0).max(1) for each in (outside, inside)
    )
    found = zip(queries, far_at.tolist(), near_at.tolist(), far.minimum(near).tolist(), strict=True)
    return {token: Needles(candidates[first], candidates[second], size) for token, first, second, size in found}


@torch.no_grad()
def _attention_inputs(model: Any, ids: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor, float] | None:
    if not model._supports_attention_backend:
        return None
    config, found = model.config.get_text_config(), []
    kinds = getattr(config, "layer_types", None) or []
    first = next((number for number, kind in enumerate(kinds) if "sliding" in kind), 0)

    def attend(_: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *__: Any, **named: Any) -> Any:
        if getattr(module, "layer_idx", first) >= first:
            found.append((query[0], key[0], value[0], named.get("scaling") or query.shape[-1] ** -0.5))
            raise _Reached
        # These tokens are no text, so in an earlier layer each attends only to itself.
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous(), None

    with applied([on_attention(attend)]), suppress(_Reached):
        model(input_ids=ids, position_ids=positions, attention_mask=torch.ones_like(ids), use_cache=False)
    return found[0] if found else None
