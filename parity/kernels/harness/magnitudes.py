"""Scaling each operand towards the ends of its type's range, to catch a kernel that holds it in a narrower type."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import msgspec
import torch

from parity.errors import BadInput
from parity.kernels.harness.answers import Answer, widened
from parity.kernels.harness.outputs import read
from parity.kernels.harness.protocol import SCALED
from parity.kernels.harness.task import Draw, KernelTask, tensors_of
from parity.store.records.kernel_contract import Fault

_EXPONENTS = {torch.float16: (12, 12, -8), torch.bfloat16: (40, 20, -24), torch.float32: (40, 20, -24)}
"""The powers of two that an operand's largest value is moved to: far up, less far up, and down.

The square of 2^40 can still be summed in float32. At 2^20 float16 overflows, and at 2^-24 it has one bit left.
"""
_GROSS_ERROR = 0.1
_NUDGES = 8
_ABOVE_NUDGES = 4


@dataclass(frozen=True, slots=True)
class ScaledDraw:
    """The first draw with one operand multiplied by a power of two."""

    task: KernelTask
    case: str
    operand: str
    exponent: int
    draw: Draw
    proportional: set[str]
    """The outputs whose answers are the first draw's times a constant, and so no harder to round."""

    @property
    def check(self) -> str:
        return f"{SCALED} {self.operand} {'up' if self.exponent > 0 else 'down'}"

    def fault(self, name: str, output: torch.Tensor) -> Fault | None:
        """Hold a proportional output to its gate. Any other may be ill-conditioned, so only a gross error counts."""
        answer = self.draw.answers[name]
        reading = read(output, answer)
        if answer.gate.passes(reading):
            return None
        if name not in self.proportional and not self._is_grossly_wrong(name, output):
            return None
        seen = reading.message if isinstance(reading, Fault) else f"{answer.gate.measure} is {reading * 100:.4g}%"
        dtype = str(self.draw.inputs[self.operand].dtype).removeprefix("torch.")
        return Fault(
            "range",
            f"is wrong when '{self.operand}' has values up to {2.0**self.exponent:.0e}, which {dtype} holds: {seen}. "
            "It may overflow, or pass through a type with a narrower range, such as float16",
        )

    def _is_grossly_wrong(self, name: str, output: torch.Tensor) -> bool:
        """Return whether an output is much further off than the reference's on inputs that differ in the last bit."""
        answer = self.draw.answers[name]
        if not output.is_floating_point():  # At this scale an index may hang on how a tie is broken.
            return False
        error = _mean_error(widened(output), answer)
        if error <= _GROSS_ERROR or not math.isfinite(error):
            return not math.isfinite(error)
        for number in range(_NUDGES):
            generator = torch.Generator(self.task.device).manual_seed(number)
            nudged = {key: _nudged(self.draw.inputs[key], generator) for key in _scalable(self.task, self.draw)}
            moved = self.task.with_answers(self.case, self.draw.inputs | nudged).answers[name].expected
            if error <= _ABOVE_NUDGES * _mean_error(moved, answer):
                return False
        return True


def scaled_draws(task: KernelTask, case: str, first: Draw) -> Iterator[ScaledDraw]:
    """Yield a large and a small draw for each operand, where the task has an answer that its outputs can hold."""
    for operand in _scalable(task, first):
        far, near, small = _EXPONENTS[first.inputs[operand].dtype]
        # An exponential meets the limits of float32 long before its operand does, and a tiny operand may only tie.
        large = _scaled(task, case, first, operand, far, only_proportional=True)
        large = large or _scaled(task, case, first, operand, near, only_proportional=False)
        if large:
            yield large
        if scaled := _scaled(task, case, first, operand, small, only_proportional=True):
            yield scaled


def _scalable(task: KernelTask, draw: Draw) -> list[str]:
    kept = {*task.contract.scratch, *task.contract.unscaled}
    return [name for name, tensor in tensors_of(draw.inputs).items() if tensor.dtype in _EXPONENTS and name not in kept]


def _scaled(
    task: KernelTask, case: str, first: Draw, operand: str, exponent: int, *, only_proportional: bool
) -> ScaledDraw | None:
    values = first.inputs[operand]
    largest = float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0
    if not largest:
        return None
    factor = 2.0 ** (exponent - math.ceil(math.log2(largest)))
    try:
        draw = task.with_answers(case, first.inputs | {operand: values * factor})
    except BadInput:  # The reference overflows or refuses, so the task does not reach this far.
        return None
    answers, proportional = dict(draw.answers), set()
    for name, answer in draw.answers.items():
        usual = first.answers[name]
        if answer.peak != usual.peak and not _fits_its_type(answer):
            return None
        ratio = answer.peak / usual.peak if answer.dtype.is_floating_point and usual.peak else 1
        if torch.allclose(answer.expected / ratio, usual.expected / 1, 1e-5, 1e-6 * usual.peak, equal_nan=True):
            proportional.add(name)
            if answer.gate.atol:
                answers[name] = replace(
                    answer, gate=msgspec.structs.replace(answer.gate, atol=answer.gate.atol * ratio)
                )
        elif only_proportional:
            return None
    return ScaledDraw(task, case, operand, exponent, replace(draw, answers=answers), proportional)


def _fits_its_type(answer: Answer) -> bool:
    """Return whether an answer is clear of overflow, and of the smallest values, which have fewer digits."""
    if not answer.dtype.is_floating_point:
        return answer.peak <= torch.iinfo(answer.dtype).max
    limits = torch.finfo(answer.dtype)
    return limits.tiny * 1024 <= answer.peak <= limits.max / 4


def _nudged(values: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    steps = torch.randint(-1, 2, values.shape, generator=generator, device=values.device, dtype=torch.int8)
    return (values * (1 + steps * torch.finfo(torch.bfloat16).eps)).to(values.dtype)


def _mean_error(values: torch.Tensor, answer: Answer) -> float:
    expected = answer.select(answer.expected).double()
    return float((answer.select(values) - expected).abs().sum()) / (float(expected.abs().sum()) or 1.0)
