"""Attention sinks: a learned logit for each head that takes a share of the softmax."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from parity.explain.simulation.fault import SimulatedFault, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.patching import on_weights


def faults(model: Any) -> Iterator[SimulatedFault]:
    if not (modules := architecture.having(model, "sinks")):
        return
    windowed = [module for module in modules if getattr(module, "sliding_window", None)]
    others = [module for module in modules if module not in windowed]
    parts = {"": modules} | ({" in sliding layers": windowed, " in full layers": others} if windowed and others else {})
    for place, part in parts.items():
        edits = [on_weights(module, ["sinks"], partial(torch.full_like, fill_value=-1e4)) for module in part]
        yield from fixed_fault("attention-sinks", f"the attention sinks are ignored{place}", edits)
    yield from sized_faults(
        "attention-sinks",
        "the logit of each attention sink",
        lambda factor: [on_weights(module, ["sinks"], lambda sinks: sinks * factor) for module in modules],
        (0, getattr(modules[0], "scaling", 1)),
    )
