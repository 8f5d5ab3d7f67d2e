"""Sliding windows and attention chunks: the wrong size, the wrong layers, or only in prefill or in decoding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault
from parity.explain.simulation.masks import Visibility, chunks, everything, limits, own_visibility, seeing, window
from parity.reference.patching import ModelChange


def faults(model: Any) -> Iterator[SimulatedFault]:
    for kind, words, shape in (("sliding", "sliding window", window), ("chunked", "attention chunk", chunks)):
        if modules := limits(model, f"{kind}_attention"):
            size = min(modules.values())
            name, own = f"the {words} of {size} tokens", shape(size)
            others = [module for module in own_visibility(model) if module not in modules]
            masks: dict[str, dict[Any, Visibility]] = {f"{name} is ignored": dict.fromkeys(modules, everything)}
            if others:
                masks[f"{name} is applied in every layer"] = dict.fromkeys(others, own)
                masks[f"{name} is in the wrong layers"] = dict.fromkeys(modules, everything) | dict.fromkeys(
                    others, own
                )
            if shape is chunks:
                masks[f"{name} is treated as a sliding window"] = dict.fromkeys(modules, window(size))
            for step, amount in ((1, "one token too long"), (-1, "one token too short")):
                edits = seeing(dict.fromkeys(modules, shape(size + step)))
                yield from fixed_fault("sliding-window", f"{name} is {amount}", edits, **beyond(min(size, size + step)))
            for text, mask in masks.items():
                yield from fixed_fault("sliding-window", text, seeing(mask), **beyond(size))
            for phase in ("decoding", "prefill"):
                yield _ignored_in(phase, name, list(modules), own, size)


def faults_from(model: Any, length: int) -> Iterator[SimulatedFault]:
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
