"""Loading a task's reference and added checks, and generating inputs from them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from parity.errors import BadInput, unknown
from parity.kernels.harness.loading import load_module, task_errors
from parity.schema.codec import digest
from parity.schema.kernel import Contract

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True, slots=True)
class Draw:
    """One set of inputs with the reference's answer. A role is only ever given copies of these tensors."""

    inputs: Tensors
    expected: torch.Tensor
    exact: bool = False


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of a tensor's bytes, in which NaN equals itself and -0 differs from +0."""
    return tensor.reshape(-1).view(torch.uint8)


def same_bytes(one: torch.Tensor, other: torch.Tensor) -> bool:
    return torch.equal(as_bytes(one), as_bytes(other))


class KernelTask:
    def __init__(self, folder: Path, contract: Contract, device: torch.device, seed: int) -> None:
        self.contract, self.device, self._seed = contract, device, seed
        self._file, self._checks_file = folder / "reference.py", folder / "checks.py"
        with task_errors(self._file):
            self.reference = load_module(self._file)
        for name in ("inputs", "output_shape", "reference"):
            if not callable(getattr(self.reference, name, None)):
                raise BadInput(f"{self._file} defines no {name}().")
        self._added = []
        if self._checks_file.exists():
            with task_errors(self._checks_file):
                checks = vars(load_module(self._checks_file))
                for kind in ("DRAWS", "EXACT"):
                    self._added += [(change.__name__, change, kind == "EXACT") for change in checks.get(kind, ())]

    def inputs(self, case: str, label: str) -> Tensors:
        """Generate inputs.

        The same case, label and seed give the same ones. On the meta device they are only shapes.
        """
        with self._running(self._file, case, label):
            inputs = self.reference.inputs(**(self.contract.cases | self.contract.small)[case])
            if not isinstance(inputs, dict) or not inputs or "out" in inputs:
                raise TypeError("inputs() must return a dictionary of tensors, none of them named 'out'")
            return {name: tensor.to(self.device).contiguous() for name, tensor in inputs.items()}

    def output_shape(self, case: str) -> tuple[int, ...]:
        with task_errors(self._file):
            return tuple(self.reference.output_shape(**(self.contract.cases | self.contract.small)[case]))

    def draw(self, case: str, label: str) -> Draw:
        return self._with_answer(case, self.inputs(case, label))

    def changes(self, case: str, first: Draw) -> Iterator[tuple[str, Draw]]:
        """Yield named variations of the first draw.

        Each operand is changed alone, then each replay's group, then all operands. The added checks come last.
        """
        other = self.inputs(case, "other")
        for name, tensor in other.items():
            if len(other) > 1 and not same_bytes(tensor, first.inputs[name]):
                yield f"only {name} changed", self._with_answer(case, first.inputs | {name: tensor})
        for replay, names in self.contract.replays.items():
            if missing := [name for name in names if name not in other]:
                raise unknown("operand", missing[0], other, f"contract.toml: replays.{replay}")
            again = self.inputs(case, f"replay {replay}")
            yield f"replay {replay}", self._with_answer(case, first.inputs | {name: again[name] for name in names})
        yield "new values", self.draw(case, "new")
        for check, inputs, exact in self.added(case, first.inputs):
            yield check, self._with_answer(case, inputs, exact)

    def added(self, case: str, first: Tensors) -> Iterator[tuple[str, Tensors, bool]]:
        """Yield each added check's name and inputs, and whether its answer must be exact."""
        for name, change, exact in self._added:
            with self._running(self._checks_file, case, f"added {name}"):
                changed = change(**_copies(first))
                for operand, tensor in changed.items():
                    old = first.get(operand)
                    if old is None or (tensor.shape, tensor.dtype) != (old.shape, old.dtype):
                        raise TypeError(
                            f"{name}() must return operands with their shapes and dtypes, unlike '{operand}'"
                        )
                if all(same_bytes(tensor, first[operand]) for operand, tensor in changed.items()):
                    raise ValueError(f"{name}() changes no operand of case {case}, so it checks nothing")
            yield f"added {name}", first | changed, exact

    def _with_answer(self, case: str, inputs: Tensors, exact: bool = False) -> Draw:
        with self._running(self._file, case, "reference"):
            expected = self.reference.reference(**_copies(inputs))
            if not isinstance(expected, torch.Tensor) or expected.dtype not in (torch.float32, torch.float64):
                raise TypeError("reference() must return float32: in 16 bits it would use up much of the limit itself")
            if expected.shape != (shape := self.output_shape(case)) or not expected.numel():
                raise ValueError(f"reference() gives the shape {tuple(expected.shape)}, and output_shape() {shape}")
            if not expected.isfinite().all():
                raise ValueError(f"reference() is not finite on case {case}")
            return Draw(inputs, expected.float().to(self.device), exact)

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


def _copies(inputs: Tensors) -> Tensors:
    return {name: tensor.clone() for name, tensor in inputs.items()}
