"""A fault that can be given to the reference."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from parity.reference.patching import Edit, ModelChange
from parity.store.records.judgement import CauseName


@dataclass(frozen=True, slots=True)
class SimulatedFault:
    name: CauseName
    words: Callable[[float], str]
    """What is wrong, given the size."""
    change: Callable[[float], ModelChange] = lambda _: ModelChange()
    prompt: Callable[[list[int]], list[int]] | None = None
    by_request: Callable[[int], ModelChange] | None = None
    """For a fault that treats prefill and decoding differently: the change, given the length of a request's prompt."""
    size: float | None = None
    """Where a search for the size begins. Zero is no fault. None for a fault that has no size."""
    sizes: tuple[float, float] = (-1.0, 1e6)
    where: str | None = None
    beyond: int | None = None
    """For a fault that depends on the length: how many tokens it leaves untouched, which may be none."""
    is_rounding: bool = False
    """Two programs round a few values differently, so such a fault cannot be matched down to the noise."""
    usual_in: str | None = None
    """The dtype in which every correct engine does this, so that it is a part of the noise."""


def fixed_fault(name: CauseName, words: str, edits: Iterable[Edit], **more: Any) -> list[SimulatedFault]:
    """Return a fault that has no size, or nothing if the model has no part to edit."""
    change = ModelChange(list(edits), more.pop("first_layer", 0))
    return [SimulatedFault(name, lambda _: words, lambda _: change, **more)] if change else []


def sized_faults(
    name: CauseName, what: str, edits: Callable[[float], Iterable[Edit]], factors: Iterable[float], **more: Any
) -> list[SimulatedFault]:
    """Return a fault that multiplies `what` by a factor, once for each factor from which a search should begin."""

    def words(size: float) -> str:
        return f"{what} is left out" if abs(1 + size) < 0.02 else f"{what} is multiplied by about {1 + size:.3g}"

    def change(size: float) -> ModelChange:
        return ModelChange(list(edits(1 + size)))

    starts = [factor - 1 for factor in dict.fromkeys(factors) if factor != 1]
    return [SimulatedFault(name, words, change, size=start, **more) for start in starts if change(start)]


def beyond(length: int) -> dict[str, Any]:
    """Return the fields of a fault that begins after so many tokens."""
    return {"beyond": length, "where": f"beyond {length} tokens"}
