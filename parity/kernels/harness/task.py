"""Loading a task's reference and added checks, and generating inputs from them."""

import copy
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch

from parity.errors import BadInput, unknown
from parity.kernels.harness.answers import Answer, answer_from
from parity.kernels.harness.loading import load_module, task_errors
from parity.store.records.codec import digest
from parity.store.records.kernel_contract import OUT, Contract

Tensors = dict[str, torch.Tensor]
Operands = dict[str, Any]
"""A kernel's arguments by name. Each is a tensor, a number, a string or None."""


@dataclass(frozen=True, slots=True)
class Draw:
    """One set of inputs with the reference's answer for each output. A role is only ever given copies of these."""

    inputs: Operands
    answers: dict[str, Answer]
    scratch: tuple[str, ...] = ()
    """The inputs that the kernel may overwrite."""
    exact: bool = False
    added: str | None = None
    """The name of the added check that made the inputs, if one did."""


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's bytes, in which NaN equals itself and -0 differs from +0."""
    return tensor.contiguous().view(-1).view(torch.uint8)


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(as_bytes(one), as_bytes(other))


def tensors_of(operands: Operands) -> Tensors:
    return {name: value for name, value in operands.items() if isinstance(value, torch.Tensor)}


def scalars_of(operands: Operands) -> Operands:
    return {name: value for name, value in operands.items() if not isinstance(value, torch.Tensor)}


class KernelTask:
    def __init__(self, folder: Path, contract: Contract, device: torch.device, seed: int) -> None:
        self.contract, self.device, self._seed = contract, device, seed
        self._file, self._checks_file = folder / "reference.py", folder / "checks.py"
        self.filled = [name for name, output in contract.all_outputs.items() if not output.in_place]
        """The outputs that a kernel fills or returns. It updates the others in place."""
        with task_errors(self._file):
            self.reference = load_module(self._file)
        for name in ("inputs", *["output_shape"] * bool(self.filled), "reference"):
            if not callable(getattr(self.reference, name, None)):
                raise BadInput(f"{self._file} defines no {name}().")
        self._scalars: dict[str, Operands] = {}
        self._added = []
        if self._checks_file.exists():
            with task_errors(self._checks_file):
                checks = vars(load_module(self._checks_file))
                for kind in ("DRAWS", "EXACT"):
                    self._added += [(change.__name__, change, kind == "EXACT") for change in checks.get(kind, ())]
        self.causes = {name: _first_paragraph(change) for name, change, _ in self._added}
        """What each added check's docstring says about the kernels that fail it."""
        if strangers := contract.checks.keys() - self.causes.keys():
            raise unknown("added check", min(strangers), self.causes, f"{folder.name}/contract.toml: [checks]")

    def reseeded(self, offset: int) -> Self:
        other = copy.copy(self)
        other._seed += offset
        return other

    def inputs(self, case: str, label: str) -> Operands:
        """Generate inputs.

        The same case, label and seed give the same ones. On the meta device they are only shapes.
        """
        with self._running(self._file, case, label):
            inputs = self.reference.inputs(**self.contract.parameters(case))
            self._check_inputs(case, inputs)
            tensors = {name: tensor.to(self.device).contiguous() for name, tensor in tensors_of(inputs).items()}
            return {**inputs, **tensors}

    def _check_inputs(self, case: str, inputs: object) -> None:
        if not isinstance(inputs, dict) or not (tensors := tensors_of(inputs)):
            raise TypeError("inputs() must return a dictionary of tensors, and of any scalars")
        if taken := inputs.keys() & self.filled:
            raise TypeError(f"inputs() gives '{min(taken)}', which is an output. Rename it, or mark it in_place")
        updated = self.contract.all_outputs.keys() - self.filled
        if missing := {*updated, *self.contract.scratch} - tensors.keys():
            raise TypeError(f"inputs() gives no tensor '{min(missing)}', which the contract names")
        if strangers := set(self.contract.unscaled) - tensors.keys():
            raise unknown("operand", min(strangers), tensors, "contract.toml: unscaled")
        for name in updated:
            if tensors[name].dtype != self._dtype(name):
                raise TypeError(f"inputs() gives '{name}' as {tensors[name].dtype}. Give that dtype under [outputs]")
        for name, value in scalars_of(inputs).items():
            if not isinstance(value, int | float | str | None):
                raise TypeError(f"inputs() gives '{name}' as a {type(value).__name__}, which is no tensor or scalar")
        if self._scalars.setdefault(case, scalars_of(inputs)) != scalars_of(inputs):
            raise ValueError("inputs() draws a scalar at random, but a graph fixes it. Vary it in an added check")

    def output_shape(self, case: str, name: str = OUT) -> tuple[int, ...]:
        """Return the shape of one of the outputs that the kernel fills."""
        with task_errors(self._file):
            shapes = self.reference.output_shape(**self.contract.parameters(case))
            return tuple(_by_name(shapes, self.filled, "output_shape")[name])

    def arguments(self, case: str, inputs: Operands) -> Operands:
        """Return all that one plain call takes: outputs of zeros, and a copy of the inputs."""
        return {
            name: torch.zeros(self.output_shape(case, name), dtype=self._dtype(name), device=self.device)
            for name in self.filled
        } | _copies(inputs)

    def draw(self, case: str, label: str) -> Draw:
        return self.with_answers(case, self.inputs(case, label))

    def changes(self, case: str, first: Draw) -> Iterator[tuple[str, Draw]]:
        """Yield named variations of the first draw.

        Each operand is changed alone, then each replay's group, then all operands.
        """
        other = tensors_of(self._without_scratch(self.inputs(case, "other")))
        for name, tensor in other.items():
            if len(other) > 1 and not same_bytes(tensor, first.inputs[name]):
                yield f"only {name} changed", self.with_answers(case, first.inputs | {name: tensor})
        for replay, names in self.contract.replays.items():
            if missing := [name for name in names if name not in other]:
                raise unknown("operand", missing[0], other, f"contract.toml: replays.{replay}")
            again = self.inputs(case, f"replay {replay}")
            yield f"replay {replay}", self.with_answers(case, first.inputs | {name: again[name] for name in names})
        yield "new values", self.draw(case, "new")

    def added_draws(self, case: str, first: Draw) -> Iterator[tuple[str, Draw]]:
        for name, inputs, exact in self.added(case, first.inputs):
            yield f"added {name}", self.with_answers(case, inputs, exact, name)

    def added(self, case: str, first: Operands) -> Iterator[tuple[str, Operands, bool]]:
        """Yield each added check's name and inputs, and whether its answer must be exact."""
        operands = self._without_scratch(first)
        for name, change, exact in self._added:
            with self._running(self._checks_file, case, f"added {name}"):
                changed = change(**_copies(operands))
                for operand, value in changed.items():
                    if operand not in operands or _form(value) != _form(operands[operand]):
                        raise TypeError(
                            f"{name}() must return operands with their shapes and dtypes, unlike '{operand}'"
                        )
                same_tensors = all(same_bytes(new, first[operand]) for operand, new in tensors_of(changed).items())
                if same_tensors and scalars_of(first | changed) == scalars_of(first):
                    if case not in self.contract.listed:  # A drawn shape may be too small for this check.
                        continue
                    raise ValueError(f"{name}() changes no operand of case {case}, so it checks nothing")
            yield name, first | changed, exact

    def with_answers(self, case: str, inputs: Operands, exact: bool = False, added: str | None = None) -> Draw:
        with self._running(self._file, case, "reference"):
            given = self.reference.reference(**_copies(self._without_scratch(inputs)))
            answers = {}
            for name, expected in _by_name(given, list(self.contract.all_outputs), "reference").items():
                before = inputs.get(name)
                shape = self.output_shape(case, name) if before is None else tuple(before.shape)
                try:
                    answers[name] = answer_from(self.contract, name, expected, shape, before, self.device, exact=exact)
                except ValueError as error:
                    where = f"case {case}" + f", output '{name}'" * (name != OUT)
                    raise ValueError(f"reference() {error} ({where})") from None
            return Draw(inputs, answers, tuple(self.contract.scratch), exact, added)

    def _dtype(self, output: str) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.contract.dtype_of(output))
        return dtype

    def _without_scratch(self, inputs: Operands) -> Operands:
        return {name: value for name, value in inputs.items() if name not in self.contract.scratch}

    @contextmanager
    def _running(self, file: Path, case: str, label: str) -> Iterator[None]:
        """Run the task's code seeded, on the device, and in true float32 even if a role has switched TF32 on."""
        seed = int(digest([self._seed, case, label])[:15], 16)
        # torch.manual_seed takes a stack trace for each kind of device that it might one day meet.
        (torch.cuda if self.device.type == "cuda" else torch.default_generator).manual_seed(seed)
        backends = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        lowered = any(backend.fp32_precision not in ("none", "ieee") for backend in backends)
        if lowered:
            torch.set_float32_matmul_precision("highest")
        try:
            with task_errors(file), self.device:
                yield
        finally:
            if lowered:
                torch.set_float32_matmul_precision("high")


def _copies(inputs: Operands) -> Operands:
    return inputs | {name: tensor.clone() for name, tensor in tensors_of(inputs).items()}


def _form(value: object) -> tuple[torch.Size, torch.dtype] | None:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def _by_name(given: object, names: list[str], function: str) -> dict[str, Any]:
    """Return what one of the reference's functions gave for each output. For a single one it needs no dictionary."""
    if not isinstance(given, dict) and len(names) == 1:
        return {names[0]: given}
    if not isinstance(given, dict) or given.keys() != set(names):
        raise TypeError(f"{function}() must return a dictionary with the keys {', '.join(names)}")
    return {name: given[name] for name in names}


def _first_paragraph(function: object) -> str:
    return " ".join((inspect.getdoc(function) or "").partition("\n\n")[0].split())
