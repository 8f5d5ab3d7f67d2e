"""Changing which earlier tokens each token attends to."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from parity.reference import architecture
from parity.reference.patching import Edit, on_attention

Visibility = Callable[[Tensor, Tensor], Tensor]
"""Whether the query at each position sees the key at each position. No query ever sees a later key."""
_QUERIES_AT_ONCE = 512


def everything(query: Tensor, key: Tensor) -> Tensor:
    return key <= query


def window(size: int) -> Visibility:
    return lambda query, key: query - key < size


def chunks(size: int) -> Visibility:
    return lambda query, key: query // size == key // size


def limits(model: Any, kind: str) -> dict[Any, int]:
    """Return the attention modules of the kind `sliding_attention` or `chunked_attention`, each with its size."""
    config = model.config.get_text_config()
    size = getattr(config, "sliding_window" if kind == "sliding_attention" else "attention_chunk_size", None)
    kinds = getattr(config, "layer_types", None)
    blocks = architecture.blocks(model, "attention") if size else []
    return {block.module: size for block in blocks if size and (not kinds or kinds[block.layer] == kind)}


def own_visibility(model: Any) -> dict[Any, Visibility]:
    """Return what each attention module sees when nothing is wrong."""
    own: dict[Any, Visibility] = {block.module: everything for block in architecture.blocks(model, "attention")}
    own |= {module: window(size) for module, size in limits(model, "sliding_attention").items()}
    return own | {module: chunks(size) for module, size in limits(model, "chunked_attention").items()}


def seeing(visibilities: Mapping[Any, Visibility]) -> list[Edit]:
    """Return the edits that give these attention modules another mask. The keys must begin at position 0."""

    def masked(attend: Any, module: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, **named: Any) -> Any:
        if module not in visibilities:
            return attend(module, queries, keys, values, mask, **named)
        positions, outputs = torch.arange(keys.shape[2], device=keys.device), []
        own = positions[-queries.shape[2] :]
        for part, at in zip(queries.split(_QUERIES_AT_ONCE, 2), own.split(_QUERIES_AT_ONCE), strict=True):
            visible = visibilities[module](at[:, None], positions) & (positions <= at[:, None])
            used = visible.any(0).nonzero()
            span = slice(int(used[0]), int(used[-1]) + 1)
            bias = torch.where(visible[None, None, :, span], 0, torch.finfo(keys.dtype).min).to(keys.dtype)
            outputs.append(attend(module, part, keys[:, :, span], values[:, :, span], bias, **named)[0])
        return torch.cat(outputs, 1), None

    return [on_attention(masked)] if visibilities else []
