"""Comparing many launches on the same inputs, on the device, to tell corruption from sums in another order."""

import math
import time
from collections.abc import Callable, Iterable

import torch

from parity.kernels.harness.answers import Answer, differs, rounded, widened
from parity.kernels.harness.buffers import Slot
from parity.kernels.harness.task import Draw, Tensors
from parity.store.records.kernel_contract import Fault

RACING = "is wrong only now and then on the same inputs, as after a race"
_LAUNCHES_BETWEEN_WAITS = 32
_ABOVE_OWN_ERROR = 4
_LEAST_MOVE = 0.25
"""The share of its tolerance by which any element may move."""


class Spread:
    """The least and the greatest value that each element has had, over all launches on one draw."""

    def __init__(self, draw: Draw, right: Tensors) -> None:
        """`right` holds outputs that have met the gate."""
        self.draw, self._right = draw, right
        self._low = {name: _comparable(output).clone() for name, output in right.items()}
        self._high = {name: low.clone() for name, low in self._low.items()}

    def add(self, outputs: Tensors) -> None:
        """Take in one launch without waiting for the device. A NaN stays in both bounds."""
        for name, low in self._low.items():
            output = _comparable(outputs[name].detach())
            torch.minimum(low, output, out=low)
            torch.maximum(self._high[name], output, out=self._high[name])

    def spoiled(self, name: str) -> str | None:
        """Return, in words, which elements of an output some launch has spoiled, or None."""
        if torch.equal(self._low[name], self._high[name]):
            return None
        answer, right = self.draw.answers[name], widened(self._right[name])
        low, high = widened(self._low[name]), widened(self._high[name])
        target = rounded(answer.expected, answer.dtype) if answer.gate.exact else answer.expected
        tolerance = _tolerance(answer)
        is_outside = _further(low, target, tolerance) | _further(high, target, tolerance)
        noise = _noise(right, answer, tolerance)
        spoiled = is_outside & (_further(low, right, noise) | _further(high, right, noise))
        if not spoiled.any():
            return None
        at = int(spoiled.flatten().byte().argmax())
        least, most, expected = (each.flatten()[at].item() for each in (low, high, target))
        values = f"{least:.5g} to {most:.5g}" if not math.isnan(least) else "NaN or unwritten"
        return (
            f"{int(spoiled.count_nonzero()):,} of {spoiled.numel():,} elements were spoiled, by more than another "
            f"order of sums explains. The first should be {expected:.5g}, and was {values}"
        )


class Soak:
    """Launches a role many times on a few draws, and keeps the spread of each."""

    def __init__(self, wait_for_device: Callable[[], None]) -> None:
        self._wait_for_device = wait_for_device
        self.spreads: list[Spread] = []
        self.launches = 0
        self.stray_write: Fault | None = None

    def run(
        self, slots: list[Slot], launch_each: Callable[[], Iterable[Tensors]], count: int, seconds: tuple[float, float]
    ) -> None:
        """Make `count` launches, or as many as take between the least and the most `seconds`.

        Neighbouring slots get different draws, so that what one launch leaves behind is wrong for the next.
        """
        turns = len(self.spreads)
        shortest, longest = (limit / turns for limit in seconds)
        for turn in range(turns):
            spreads = [self.spreads[(turn + index) % turns] for index in range(len(slots))]
            for slot, spread in zip(slots, spreads, strict=True):
                slot.load(spread.draw)
            start, goal, elapsed = time.monotonic(), self.launches + count / turns, 0.0
            while elapsed < shortest or (self.launches < goal and elapsed < longest):
                for _ in range(max(1, _LAUNCHES_BETWEEN_WAITS // len(slots))):
                    for spread, outputs in zip(spreads, launch_each(), strict=True):
                        spread.add(outputs)
                    self.launches += len(slots)
                self._wait_for_device()
                elapsed = time.monotonic() - start
            for slot in slots:
                self.stray_write = slot.stray_write() or self.stray_write

    def race(self, output: str) -> Fault | None:
        spoiled = next(filter(None, (spread.spoiled(output) for spread in self.spreads)), None)
        return Fault("race", f"{RACING}. In {self.launches:,} launches, {spoiled}") if spoiled else None


def _comparable(output: torch.Tensor) -> torch.Tensor:
    return widened(output) if output.is_floating_point() and output.element_size() == 1 else output


def _tolerance(answer: Answer) -> torch.Tensor | float:
    """Return how far each element may be from the reference."""
    gate = answer.gate
    if gate.max_error:
        return gate.max_error * answer.peak
    return (gate.atol or 0) + gate.rtol * answer.expected.abs() if gate.rtol else gate.atol or 0


def _noise(right: torch.Tensor, answer: Answer, tolerance: torch.Tensor | float) -> torch.Tensor | float:
    """Return how far an element that is out of tolerance may move between launches.

    Only a gate that forgives a share of the elements has such elements. Another order of sums changes the last bit,
    and otherwise moves an element about as far as the kernel's own rounding errors do.
    """
    if (answer.gate.within or 1) == 1:
        return 0
    last_bit = answer.expected.abs() * (torch.finfo(answer.dtype).eps if answer.dtype.is_floating_point else 0)
    errors = (((right - answer.expected).abs() - last_bit / 2) / tolerance).nan_to_num(0)
    own_error = float(errors.masked_fill(errors > 1, 0).max())
    return last_bit + tolerance * max(_LEAST_MOVE, _ABOVE_OWN_ERROR * own_error)


def _further(values: torch.Tensor, origin: torch.Tensor, distance: torch.Tensor | float) -> torch.Tensor:
    """Return which values are further than `distance` from `origin`. NaN and infinity are near only to themselves."""
    is_near = ((values - origin).abs() <= distance) & origin.isfinite()
    return differs(values, origin) & ~is_near
