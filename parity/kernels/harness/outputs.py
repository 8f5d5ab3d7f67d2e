"""Comparing a role's output with the reference, and planting faults in a right one to learn what the gate catches."""

import math
from collections.abc import Callable
from itertools import takewhile
from typing import Any

import torch

from parity.kernels.harness.answers import Answer, differs, rounded, widened
from parity.kernels.harness.buffers import poisoned
from parity.kernels.harness.task import Tensors, same_bytes
from parity.store.host.words import count
from parity.store.records.kernel_contract import Fault, Reading
from parity.store.records.kernel_report import PlantedFault

_SCALES = (1.0, 0.5, 0.25, 0.1, 0.05, 0.03, 0.02, 0.01)
_SHARES = (1.0, 0.5, 0.25, 0.1, 0.05, 0.02, 0.01, 0.005, 0.002, 0.001, 0.0)
"""How much of the output is wrong. Zero stands for one element."""


def returned(result: Any, names: list[str], buffers: Tensors, arguments: Tensors) -> Tensors | Fault:
    """Return the outputs that a call filled or returned, or a fault if one is malformed.

    A kernel may return nothing, one tensor, or a tuple or dictionary of the outputs in `names`. It may return the
    in-place outputs among them, but those are always read where they lie.
    """
    values = result if isinstance(result, tuple | list) else [result]
    if result is None or not names:
        given = {name: arguments[name] for name in names}
    elif isinstance(result, dict):
        given = result
    elif len(values) in (len(names), len(buffers)):
        given = dict(zip(names if len(values) == len(names) else buffers, values, strict=True))
    else:
        return Fault("shape", f"returned {count(len(values), 'value')} for {', '.join(names)}")
    if not set(names) <= given.keys() <= buffers.keys():
        return Fault("shape", f"returned the keys {', '.join(map(str, given))} for {', '.join(names)}")
    for name in names:
        if fault := malformed(given[name], buffers[name]):
            return fault if len(buffers) == 1 else Fault(fault.code, f"'{name}': {fault.message}")
    return buffers | {name: given[name] for name in names}


def malformed(result: object, like: torch.Tensor) -> Fault | None:
    """Return a fault if a role's result is not a dense tensor with the right device, shape and dtype."""
    if type(result) is not torch.Tensor:
        return Fault("not-a-tensor", f"returned a {type(result).__name__}, and only a plain torch.Tensor is read")
    if result.layout != torch.strided or result.device != like.device:
        return Fault(
            "not-a-tensor", f"returned a {result.layout} tensor on {result.device}, not a dense one on {like.device}"
        )
    if result.shape != like.shape:
        return Fault("shape", f"gave the shape {tuple(result.shape)}, not {tuple(like.shape)}")
    if result.dtype != like.dtype:
        return Fault("dtype", f"gave {result.dtype}, not {like.dtype}")
    if any(stride == 0 and size > 1 for stride, size in zip(result.stride(), result.shape, strict=True)):
        return Fault("shape", "gave a broadcast view of a smaller tensor")
    return None


def read(output: torch.Tensor, answer: Answer) -> Reading:
    """Return an output's error, or a fault that an error figure would hide, such as NaN or unwritten elements."""
    values, expected, size = widened(output), answer.expected, output.numel()
    untouched = answer.before is not None and same_bytes(output, answer.before)
    if untouched and differs(values, rounded(expected, answer.dtype)).any():
        return Fault("unwritten", "left it as it was, instead of updating it in place")
    if fault := _non_finite(output, values, answer):
        return fault
    if not values.any() and rounded(expected, answer.dtype).any():
        return Fault("zeros", "the output is all zeros")
    reading = measure(values, answer)
    # Any bits are an integer, so the marker is told from an answer only in an output that is wrong.
    if reading > answer.gate.limit and not output.is_floating_point() and answer.before is None:
        wrong = (values - expected).abs() > (answer.gate.atol or 0)
        if poisoned(output)[wrong].all():
            return Fault("unwritten", f"left {int(wrong.count_nonzero()):,} of {size:,} output elements unwritten")
    return reading


def _non_finite(output: torch.Tensor, values: torch.Tensor, answer: Answer) -> Fault | None:
    """Return a fault unless the output is finite exactly where the reference is, and equal to it elsewhere."""
    if answer.counted is None and values.isfinite().all():
        return None
    wrong, size = differs(values, answer.expected), output.numel()
    if not_finite := int((wrong & ~values.isfinite()).count_nonzero()):
        if answer.before is None and (unwritten := int(poisoned(output).count_nonzero())):
            state = "unwritten" if output.element_size() > 1 else "unwritten or NaN"  # FP8 has no bits to spare.
            return Fault("unwritten", f"left {unwritten:,} of {size:,} output elements {state}")
        return Fault("non-finite", f"{not_finite:,} of {size:,} elements are NaN or infinite")
    if finite := int((wrong & ~answer.expected.isfinite()).count_nonzero()):
        return Fault("non-finite", f"{finite:,} of {size:,} elements are finite where the reference is not")
    return None


def measure(values: torch.Tensor, answer: Answer) -> float:
    """Return the figure that the gate limits: the largest relative error, or the share of elements that are wrong."""
    expected, gate = answer.expected, answer.gate
    if gate.exact:
        wrong = differs(rounded(values, answer.dtype), rounded(expected, answer.dtype))
    else:
        # The difference is NaN where both hold the same infinity.
        distance = (values - expected).abs_().nan_to_num_(0)
        if gate.atol is None or gate.rtol is None:
            return min(float(distance.max()) / (answer.peak or 1.0), 1e30)
        wrong = distance > gate.atol + gate.rtol * expected.abs()
    return min(int(wrong.count_nonzero()) / max(len(answer.select(expected)), 1), 1.0)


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
