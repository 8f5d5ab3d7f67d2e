"""A kernel task's contract, what the harness observes, and the finalized report of a run."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from parity.schema.codec import FORMAT, Name, Record, Sha256, digest
from parity.schema.judgement import Check, Problem, Verdict
from parity.schema.row import Argv, Backend, Limit

Version = Annotated[int, Meta(ge=1)]
Tolerance = Annotated[float, Meta(ge=0, le=1e6)]
Pattern = Annotated[str, Meta(min_length=1)]
Parameters = dict[str, int | float | bool | str]
"""One case: the keywords that the reference's `inputs` takes."""
Role = Literal["baseline", "candidate"]
PlantedFault = Literal["zeros", "constant", "shift", "scale", "tail", "no-update"]
Need = Literal["required", "advisory"]
FloatType = Literal["bfloat16", "float16", "float32"]
Fp8Type = Literal["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
IntegerType = Literal["int8", "uint8", "int16", "int32", "int64"]

OUT = "out"
"""The name of a task's only output, unless its contract lists others."""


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

    def passes(self, reading: "Reading") -> bool:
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

    def __post_init__(self) -> None:
        if twice := self.cases.keys() & self.small.keys():
            raise ValueError(f"The case '{min(twice)}' is in both [cases] and [small]")
        versions = [old.version for old in self.earlier]
        if len(set(versions)) < len(versions) or any(version >= self.version for version in versions):
            raise ValueError("Each [[earlier]] needs a version of its own, below the contract's")
        if twice := self.outputs.keys() & self.scratch:
            raise ValueError(f"'{min(twice)}' is in both [outputs] and scratch")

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


class Fault(Record):
    """A failure that no tolerance excuses, such as a crash or a write out of bounds."""

    code: str
    message: str


Reading = float | Fault
_STRAY_WRITES = ("out-of-bounds", "input-changed")


class Observation(Record):
    """One check of one output on one case, with a reading for each try."""

    check: str
    readings: list[Reading]
    exact: bool = False
    """Whether the answer must be exact. Each reading is then the share of elements that differ."""
    output: str = OUT
    added: str | None = None
    """The name of the added check whose inputs these were, if any."""

    def gate(self, contract: Contract) -> ErrorGate:
        return EXACT if self.exact else contract.gate_of(self.output)

    def misses(self, contract: Contract) -> list[Reading]:
        """Return the readings that are faults or over the limit."""
        gate = self.gate(contract)
        return [reading for reading in self.readings if not gate.passes(reading)]

    def fails(self, contract: Contract) -> list[Reading]:
        """Return the misses that fail a run. An advisory check excuses wrong values, but no stray write."""
        misses = self.misses(contract)
        if contract.is_advisory(self.added):
            return [miss for miss in misses if isinstance(miss, Fault) and miss.code in _STRAY_WRITES]
        return misses


class Samples(Record):
    """Times in microseconds for one call. Each sample is the mean of `calls` calls, each on inputs of its own."""

    calls: int
    warmups: list[float]
    samples: list[float]
    unseen: list[float]

    @property
    def median(self) -> float:
        ordered = sorted(self.samples)
        return (ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


class CaseTiming(Record):
    """One case's timings by role, with the candidate's speed-up over the baseline."""

    case: str
    roles: dict[str, Samples]
    speedup: float | None


class CaseRun(Record):
    observations: list[Observation]
    time: Samples | None = None
    fatal: Fault | None = None
    """The fault that ended the role's process, so that later cases did not run."""
    planted: dict[PlantedFault, float | None] = {}
    """For each fault planted in the role's outputs, the smallest size that the gate caught, or None."""
    weakest: dict[PlantedFault, str] = {}
    """For a task with several outputs, the one that set each figure in `planted`."""
    causes: dict[str, str] = {}
    """What each added check that the role missed says about the kernels that miss it."""
    tuned: dict[str, str] = {}
    """The configuration that each of Triton's autotuners chose, by the kernel's name."""
    ignored_options: list[str] = []
    """The launch options that only AMD's compiler knows, and that were left out on another card."""
    false_assumptions: list[str] = []
    """The file and line of each `tl.assume` whose condition was false. Only the interpreter can tell."""


class RoleRun(Record):
    cases: dict[str, CaseRun] = {}
    faults: list[Fault] = []
    implemented: bool = True
    imported: dict[str, Sha256] = {}
    """The user's other Python files that it loaded, by path from the workspace."""
    cannot_run: str | None = None
    """Why the role stopped early without failing, such as a lack of device memory."""


class Machine(Record):
    """Where a role ran. Two timings are comparable only if their machines are equal."""

    platform: Name
    device: dict[str, Any]
    runtime: dict[str, Any]


class Tool(Record):
    """A checker, such as a sanitizer. The program under test is added to the end of `command`."""

    backend: Backend
    finding: Pattern
    """A pattern that matches a line of the tool's output when it has found something."""
    safe: Argv
    bug: Argv
    """The controls: a program that is correct, and one with a bug of the kind that the tool is there to find."""
    command: list[str] = []
    env: dict[str, str] = {}
    finished: Pattern | None = None
    """A pattern that matches the tool's output only if it watched the program to the end."""
    required: bool = True
    cases: Literal["all", "small"] = "all"
    """A slow tool may watch only the small cases, unless a run names others."""
    description: str = ""

    def __post_init__(self) -> None:
        for pattern in filter(None, (self.finding, self.finished)):
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"'{pattern}' is not a regular expression: {error}") from None


class Tools(Record):
    format: int = FORMAT
    tools: dict[Name, Tool] = {}


class ToolRun(Record):
    """A tool's result: whether it can run here, passed its controls and ran to the end, and what it found."""

    name: Name
    required: bool
    available: bool
    qualified: bool
    ran: bool
    findings: list[str] = []
    reason: str = ""
    """Why it is not available or not qualified, or did not run."""
    controls: dict[str, str] = {}
    executable: Sha256 | None = None

    @property
    def clean(self) -> bool:
        return self.qualified and self.ran and not self.findings


class TrialOptions(Record):
    """The options that make one run differ from what its row tracks."""

    candidate: str | None = None
    """FILE or FILE:FUNCTION."""
    contract: Version | None = None
    seed: int | None = None
    tools: list[str] = []
    timeout: float | None = None

    @property
    def is_trial(self) -> bool:
        """Whether any option is set. Such a run neither passes nor fails the row."""
        return self != TrialOptions()


class KernelReport(Record):
    format: int
    task: Name
    created: str
    backend: Backend
    contract: Contract
    candidate: str
    """The candidate's file, relative to the workspace if it lies inside, with `:function` if one was given."""
    sources: dict[str, Sha256]
    """The hashes of harness, contract, reference, checks, baseline and candidate before the run."""
    machine: Machine
    seed: int
    repeat: int
    cases: list[str]
    roles: dict[Role, RoleRun]
    problems: list[Problem]
    checks: list[Check]
    verdict: Verdict
    tools: list[ToolRun] = []
    planted: bool = False
    """Whether the run tested its gate with planted faults. Reports from parity's first release did not."""
    seal: Sha256 | None = None
    """The digest of all other fields, which `finalized` sets. A report without it was never finished."""

    def finalized(self) -> "KernelReport":
        return replace(self, seal=digest(replace(self, seal=None)))

    def time(self, role: Role, case: str) -> Samples | None:
        run = self.roles[role].cases.get(case) if role in self.roles else None
        return run.time if run else None

    def speedup(self, case: str) -> float | None:
        """Return the baseline's time over the candidate's, or None unless the run passed and was timed."""
        baseline, candidate = self.time("baseline", case), self.time("candidate", case)
        return baseline.median / candidate.median if baseline and candidate and self.verdict == "pass" else None
