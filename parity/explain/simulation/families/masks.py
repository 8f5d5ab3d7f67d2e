"""Faults in which earlier tokens each token attends to: sliding windows, attention chunks and a chunked prefill."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.families.constants import with_positions
from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault
from parity.reference import architecture
from parity.reference.patching import Edit, ModelChange, on_attention

Visibility = Callable[[Tensor, Tensor], Tensor]
"""Whether the query at each position sees the key at each position. No query ever sees a later key."""
_QUERIES_AT_ONCE = 512
_RECURRENT = ("mamba", "linear-attention", "convolution")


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


def window_faults(model: Any) -> Iterator[SimulatedFault]:
    for kind, words, shape in (("sliding", "sliding window", window), ("chunked", "attention chunk", chunks)):
        if modules := limits(model, f"{kind}_attention"):
            size = min(modules.values())
            name, own = f"the {words} of {size} tokens", shape(size)
            others = [module for module in own_visibility(model) if module not in modules]
            ignored, everywhere = dict.fromkeys(modules, everything), dict.fromkeys(others, own)
            masks: dict[str, Mapping[Any, Visibility]] = {f"{name} is ignored": ignored}
            if others:
                masks[f"{name} is applied in every layer"] = everywhere
                masks[f"{name} is in the wrong layers"] = ignored | everywhere
            if shape is chunks:
                masks[f"{name} is treated as a sliding window"] = dict.fromkeys(modules, window(size))
            for step, amount in ((1, "one token too long"), (-1, "one token too short")):
                edits = seeing(dict.fromkeys(modules, shape(size + step)))
                yield from fixed_fault("sliding-window", f"{name} is {amount}", edits, **beyond(min(size, size + step)))
            for text, mask in masks.items():
                yield from fixed_fault("sliding-window", text, seeing(mask), **beyond(size))
            for phase in ("decoding", "prefill"):
                yield _ignored_in(phase, name, list(modules), own, size)


def window_faults_from(model: Any, length: int) -> Iterator[SimulatedFault]:
    """Yield a window of this length, in the layers that have another one or else in all."""
    modules = limits(model, "sliding_attention")
    if length not in modules.values():
        own = f"has one of {min(modules.values())}" if modules else "has none"
        words = f"attention has a sliding window of {length} tokens, where the model {own}"
        edits = seeing(dict.fromkeys(modules or own_visibility(model), window(length)))
        yield from fixed_fault("sliding-window", words, edits, **beyond(length))


def _ignored_in(phase: str, name: str, modules: list[Any], own: Visibility, size: int) -> SimulatedFault:
    def visible(prefilled: int, query: Tensor, key: Tensor) -> Tensor:
        return own(query, key) | (query >= prefilled if phase == "decoding" else query < prefilled)

    return SimulatedFault(
        "sliding-window",
        lambda _: f"{name} is ignored in {phase}",
        by_request=lambda prefilled: ModelChange(seeing(dict.fromkeys(modules, partial(visible, prefilled)))),
        **beyond(size),
    )


def chunk_faults_from(model: Any, size: int) -> Iterator[SimulatedFault]:
    """Yield the faults of a prefill in chunks of this size, which loses something from one chunk to the next."""
    losses: dict[str, Callable[[Any, int, int], list[Edit]]] = {
        "a chunk does not attend to the earlier ones": partial(_masked, _own_chunk),
        "each chunk's causal mask is aligned with the first key": partial(_masked, _from_first_key),
        "each chunk's positions begin at 0": _positions_restarted,
        "the recurrent state is not carried from one chunk to the next": _state_lost,
    }
    yield from (_chunk_fault(model, size, words, edits) for words, edits in losses.items() if edits(model, size, size))


def _chunk_fault(model: Any, size: int, words: str, edits: Callable[[Any, int, int], list[Edit]]) -> SimulatedFault:
    return SimulatedFault(
        "chunked-prefill",
        lambda _: f"the prompt is prefilled in chunks of {size} tokens, and {words}",
        by_request=lambda prefilled: ModelChange(edits(model, size, prefilled)),
        **beyond(size),
    )


def _own_chunk(size: int, query: Tensor, key: Tensor) -> Tensor:
    return key >= query - query % size


def _from_first_key(size: int, query: Tensor, key: Tensor) -> Tensor:
    return key <= query % size


def _masked(wrong: Callable[[int, Tensor, Tensor], Tensor], model: Any, size: int, prefilled: int) -> list[Edit]:
    def visible(own: Visibility, query: Tensor, key: Tensor) -> Tensor:
        right = own(query, key) & (key <= query)
        seen = right & (wrong(size, query, key) | (query >= prefilled))
        return torch.where(seen.any(1, keepdim=True), seen, right)

    return seeing({module: partial(visible, own) for module, own in own_visibility(model).items()})


def _positions_restarted(model: Any, size: int, prefilled: int) -> list[Edit]:
    return with_positions(model, lambda positions: torch.where(positions < prefilled, positions % size, positions))


def _state_lost(model: Any, size: int, prefilled: int) -> list[Edit]:
    def in_chunks(forward: Any, *arguments: Any, **named: Any) -> Tensor:
        states = arguments[0] if arguments else named["hidden_states"]
        return torch.cat([forward(chunk) for chunk in states.tensor_split(list(range(size, prefilled, size)), 1)], 1)

    modules = [block.module for block in architecture.blocks(model) if block.kind in _RECURRENT]
    return [(module, "forward", partial(in_chunks, module.forward)) for module in modules]
