"""Planting known faults in a role's correct outputs, to learn which of them the contract's gate would catch."""

import math
from collections.abc import Callable
from itertools import takewhile

import torch

from parity.kernels.harness.answers import Answer, widened
from parity.kernels.harness.outputs import measure
from parity.schema.kernel_report import PlantedFault

_SCALES = (1.0, 0.5, 0.25, 0.1, 0.05, 0.03, 0.02, 0.01)
_SHARES = (1.0, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 0.0)
"""How much of the output is wrong. Zero stands for one element."""


class FaultPlanter:
    """Finds the faults that the gate catches in one output of one case. One draw that shows a fault is enough."""

    def __init__(self) -> None:
        self.caught: dict[PlantedFault, float | None] = {}
        """The smallest size at which each fault was caught, or None. A fault without a size counts as 1."""

    def plant(self, output: torch.Tensor, answer: Answer) -> None:
        """Try the faults that no earlier draw has caught. `output` is what the role gave for `answer`."""
        flat, expected = answer.select(widened(output)), answer.select(answer.expected)
        if not len(flat):
            return
        # A kernel rounds after its fault and these are planted after rounding, so each scale allows for that.
        rounding = torch.finfo(output.dtype).eps if output.is_floating_point() else 0.0

        def fails(wrong: torch.Tensor) -> bool:
            return measure(wrong, Answer(expected, answer.dtype, answer.gate)) > answer.gate.limit

        def fails_scaled(by: float) -> bool:
            return by > rounding and all(fails(flat * (1 + way * (by - rounding))) for way in (1, -1))

        def fails_with_tail(share: float) -> bool:
            wrong = flat.clone()
            wrong[-max(1, math.ceil(share * len(flat))) :] += expected.abs().max()
            return fails(wrong)

        # Zeros must fail on the contract's own first draw: an added check does not make up for a gate that wide.
        if "zeros" not in self.caught:
            self._find_smallest("zeros", (1.0,), lambda _: fails(torch.zeros_like(flat)))
        if (flat != flat[0]).any():
            self._find_smallest("constant", (1.0,), lambda _: fails(flat[:1].expand_as(flat)))
            self._find_smallest("shift", (1.0,), lambda _: fails(flat.roll(1)))
        self._find_smallest("scale", _SCALES, fails_scaled)
        self._find_smallest("tail", _SHARES, fails_with_tail)
        if (before := answer.before) is not None:
            self._find_smallest("no-update", (1.0,), lambda _: measure(widened(before), answer) > answer.gate.limit)

    def _find_smallest(self, fault: PlantedFault, sizes: tuple[float, ...], fails: Callable[[float], bool]) -> None:
        known = self.caught.get(fault)
        smaller = (size for size in sizes if known is None or size < known)
        self.caught[fault] = min(takewhile(fails, smaller), default=known)


def weakest(planters: dict[str, FaultPlanter]) -> dict[PlantedFault, str]:
    """Return, for each planted fault, the output in which it had to be largest to be caught, or never was."""
    found: dict[PlantedFault, tuple[float, str]] = {}
    for name, planter in planters.items():
        for fault, size in planter.caught.items():
            needed = math.inf if size is None else size
            if fault not in found or needed > found[fault][0]:
                found[fault] = needed, name
    return {fault: name for fault, (_, name) in found.items()}
