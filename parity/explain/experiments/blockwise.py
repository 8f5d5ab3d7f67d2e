"""Comparing the hidden states of an engine in this process with the reference's, as `parity layers` does."""

from typing import Any

from parity.explain.causes import Cause
from parity.explain.layers.entry import compare_tensors
from parity.explain.layers.passes import run_pass
from parity.explain.layers.points import Points
from parity.reference.model import Reference


def first_wrong_part(reference: Reference, model: Any, dtype: str, ids: list[int]) -> Cause | None:
    """Return the first block or norm that goes wrong, as a cause. `model` may have another device and attention."""
    points = Points(model)
    states = run_pass(model, ids, points.inside_layers, {})
    comparison = compare_tensors(reference, "", ids, {point.name: rows for point, rows in states.items()}, [], dtype)
    if not comparison.first_wrong:
        return None
    first, *others = [each for each in comparison.tensors if each.status == "wrong"]
    rest = f"{len(others)} of the other {len(states) - 1} parts are also wrong" if others else "no other is"
    evidence = (
        f"given its input, its output is off by {first.error:.2%} where rounding explains {first.limit:.2%}, and {rest}"
    )
    where = comparison.first_wrong.where
    return Cause("layer", f"{where} is the first part to go wrong", evidence, where)
