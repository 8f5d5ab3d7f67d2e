"""A kernel task's contract, and the readings that its gates judge."""

from typing import Annotated, Literal
from urllib.parse import quote

from msgspec import Meta
from msgspec.structs import replace

from parity.store.records.codec import Name, Record
from parity.store.records.row import Limit

Version = Annotated[int, Meta(ge=1)]
Tolerance = Annotated[float, Meta(ge=0, le=1e6)]
Size = Annotated[int, Meta(ge=1, le=2**40)]
Value = int | float | bool | str
Parameters = dict[str, Value]
"""One case: the keywords that the reference's `inputs` takes."""
Need = Literal["required", "advisory"]
FloatType = Literal["bfloat16", "float16", "float32"]
Fp8Type = Literal["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
IntegerType = Literal["int8", "uint8", "int16", "int32", "int64"]

OUT = "out"
"""The name of a task's only output, unless its contract lists others."""


class Fault(Record):
    """A failure that no tolerance excuses, such as a crash or a write out of bounds."""

    code: str
    message: str


Reading = float | Fault


class ErrorGate(Record):
    """How far an output may be from the reference.

    Either `max_error` limits the largest error, as a share of the largest reference value, or `within` is the share of
    elements that must be within `atol` and `rtol`, or the output must be `exact`: the reference rounded to its type.
    """

    max_error: Annotated[float, Meta(gt=0, lt=1)] | None = None
    atol: Tolerance | None = None
    rtol: Tolerance | None = None
    within: Annotated[float, Meta(gt=0, le=1)] | None = None
    exact: bool = False

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.atol, self.rtol, self.within)]
        if any(given) != all(given) or sum([self.max_error is not None, all(given), self.exact]) != 1:
            raise ValueError("Give either 'max_error', or all of 'atol', 'rtol' and 'within', or 'exact = true'")

    @property
    def limit(self) -> float:
        """The most that a reading may be: the error, or the share of elements outside the tolerance."""
        return self.max_error or round(1 - (self.within or 1), 12)

    @property
    def measure(self) -> str:
        return "error" if self.max_error else "share that differs" if self.exact else "share outside tolerance"

    def passes(self, reading: Reading) -> bool:
        return not isinstance(reading, Fault) and reading <= self.limit


EXACT = ErrorGate(exact=True)


class KernelOutput(Record):
    """One tensor that a kernel writes."""

    dtype: FloatType | Fp8Type | IntegerType | None = None
    """The default is the contract's."""
    gate: ErrorGate | None = None
    """The default is the contract's for floating point, and exact for integers."""
    in_place: bool = False
    """Whether it is the input of the same name, which the kernel updates."""
    allow_inf: bool = False
    """Whether the reference may hold infinities, as masked logits do. The kernel must then give the same ones."""


class Timing(Record):
    method: Literal["graph", "calls"] = "graph"
    warmups: Annotated[int, Meta(ge=1, le=10_000)] = 10
    samples: Annotated[int, Meta(ge=10, le=10_000)] = 100
    max_unseen: Annotated[float, Meta(gt=1, le=100)] = 1.5
    """The most that a kernel may slow down on new inputs, as a ratio. It catches kernels that cache results."""
    min_speedup: Limit | None = None
    """The least speed-up over the baseline that the candidate must reach."""
    max_slowdown: Limit | None = None
    """The most that the second kernel of a comparison may be slower than the first, as a share."""


class Sizes(Record):
    """The multiples of `step` from `min` to `max`."""

    min: Size
    max: Size
    step: Size = 1

    def __post_init__(self) -> None:
        if self.min > self.max or self.min % self.step or self.max % self.step:
            raise ValueError("Give 'min' and 'max' in that order, each a multiple of 'step'")

    def __contains__(self, value: object) -> bool:
        return type(value) is int and self.min <= value <= self.max and value % self.step == 0


def shape_name(parameters: Parameters) -> str:
    """Return the name of a case that no contract lists, such as `m=37,n=1208,k=5000`. It holds the whole case."""
    return ",".join(f"{key}={_spelled(value)}" for key, value in parameters.items())


def _spelled(value: Value) -> str:
    return quote(str(value), safe="")


class EarlierContract(Record):
    version: Version
    gate: ErrorGate
    checks: dict[str, Need] = {}
    outputs: dict[Name, KernelOutput] = {}
    """The default is the outputs of the current version."""


class Contract(Record):
    format: int
    version: Version
    gate: ErrorGate
    cases: Annotated[dict[Name, Parameters], Meta(min_length=1)]
    small: dict[Name, Parameters] = {}
    """The cases that the CPU runs."""
    description: str = ""
    dtype: FloatType = "bfloat16"
    seed: Annotated[int, Meta(ge=0)] = 0
    reset_output: bool = False
    """Whether the outputs are zeroed inside every timed call. Those that are updated in place are not."""
    matrix: bool = False
    """Whether the task is a matrix product, so that each case must compile to matrix instructions."""
    replays: dict[Name, Annotated[list[str], Meta(min_length=1)]] = {}
    """Named groups of operands. Each adds a check in which just those operands get new values."""
    timing: Timing = Timing()
    earlier: list[EarlierContract] = []
    outputs: dict[Name, KernelOutput] = {}
    """What the kernel writes, by the names of its arguments. The default is one output, `out`."""
    scratch: list[str] = []
    """The inputs that are the kernel's workspace. Each is filled once, and then keeps what the kernel leaves in it."""
    checks: dict[str, Need] = {}
    """Whether each added check, by its name in checks.py, can fail a run. One that is not listed is required."""
    shapes: dict[str, Sizes | Annotated[list[Value], Meta(min_length=1)]] = {}
    """The values that each parameter may take. A kernel must be right for every combination of them."""
    unscaled: list[str] = []
    """The operands whose magnitude is part of the task, such as probabilities. The others are scaled up and down."""

    def __post_init__(self) -> None:
        if twice := self.cases.keys() & self.small.keys():
            raise ValueError(f"The case '{min(twice)}' is in both [cases] and [small]")
        versions = [old.version for old in self.earlier]
        if len(set(versions)) < len(versions) or any(version >= self.version for version in versions):
            raise ValueError("Each [[earlier]] needs a version of its own, below the contract's")
        if twice := self.outputs.keys() & self.scratch:
            raise ValueError(f"'{min(twice)}' is in both [outputs] and scratch")
        for key, allowed in self.shapes.items():
            values = [case[key] for case in self.listed.values() if key in case]
            if not values:
                raise ValueError(f"[shapes] has '{key}', which no case has")
            if isinstance(allowed, Sizes) and any(type(value) is not int for value in values):
                raise ValueError(f"'{key}' is no whole number, so give [shapes] a list of its values")

    @property
    def listed(self) -> dict[str, Parameters]:
        return self.cases | self.small

    def parameters(self, case: str) -> Parameters:
        """Return a listed case, or the shape that a name spells. Raise KeyError unless it is within `shapes`."""
        if case in self.listed:
            return self.listed[case]
        shape: Parameters = {}
        for key, _, text in (part.partition("=") for part in case.split(",")):
            allowed = self.shapes.get(key)
            listed = [each[key] for each in self.listed.values() if key in each]
            choices = {_spelled(value): value for value in (allowed if isinstance(allowed, list) else listed)}
            is_size = text.isdecimal() and (isinstance(allowed, Sizes) or not self.shapes)
            shape[key] = int(text) if is_size and text not in choices else choices[text]
            if allowed and shape[key] not in allowed:
                raise KeyError(case)
        if not any(shape.keys() == each.keys() | self.shapes.keys() for each in self.listed.values()):
            raise KeyError(case)
        return shape

    def has_case(self, case: str) -> bool:
        try:
            self.parameters(case)
        except KeyError:
            return False
        return True

    def is_promised(self, case: str) -> bool:
        """Return whether a kernel must take a case. Without `shapes` it may refuse one that is not listed."""
        return bool(self.shapes) or case in self.listed

    @property
    def all_outputs(self) -> dict[str, KernelOutput]:
        return self.outputs or {OUT: KernelOutput()}

    def dtype_of(self, output: str) -> str:
        return self.all_outputs[output].dtype or self.dtype

    def gate_of(self, output: str) -> ErrorGate:
        return self.all_outputs[output].gate or (EXACT if "int" in self.dtype_of(output) else self.gate)

    def is_advisory(self, check: str | None) -> bool:
        return self.checks.get(check or "") == "advisory"

    @property
    def gates(self) -> dict[int, ErrorGate]:
        return {old.version: old.gate for old in self.earlier} | {self.version: self.gate}

    def at(self, version: int) -> "Contract":
        """Return the contract as it was at an earlier version."""
        if version == self.version:
            return self
        [then] = (old for old in self.earlier if old.version == version)
        earlier, outputs = [old for old in self.earlier if old.version < version], then.outputs or self.outputs
        return replace(self, version=version, gate=then.gate, checks=then.checks, outputs=outputs, earlier=earlier)
