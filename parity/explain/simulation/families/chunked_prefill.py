"""A prefill in chunks that loses something from one chunk to the next."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, beyond
from parity.explain.simulation.masks import Visibility, own_visibility, seeing
from parity.explain.simulation.rope import with_positions
from parity.reference import architecture
from parity.reference.patching import Edit, ModelChange

_RECURRENT = ("mamba", "linear-attention", "convolution")


def faults_from(model: Any, size: int) -> Iterator[SimulatedFault]:
    """Yield the faults of chunks of this size."""
    losses: dict[str, Callable[[Any, int, int], list[Edit]]] = {
        "a chunk does not attend to the earlier ones": partial(_masked, _own_chunk),
        "each chunk's causal mask is aligned with the first key": partial(_masked, _from_first_key),
        "each chunk's positions begin at 0": _positions_restarted,
        "the recurrent state is not carried from one chunk to the next": _state_lost,
    }
    yield from (_fault(model, size, words, edits) for words, edits in losses.items() if edits(model, size, size))


def _fault(model: Any, size: int, words: str, edits: Callable[[Any, int, int], list[Edit]]) -> SimulatedFault:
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
