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
PlantedFault = Literal["zeros", "constant", "shift", "scale", "tail"]


class ErrorGate(Record):
    """How far an output may be from the reference.

    Either `max_error` limits the largest error, as a share of the largest reference value, or `within` is the share of
    elements that must be within `atol` and `rtol`.
    """

    max_error: Annotated[float, Meta(gt=0, lt=1)] | None = None
    atol: Tolerance | None = None
    rtol: Tolerance | None = None
    within: Annotated[float, Meta(gt=0, le=1)] | None = None

    def __post_init__(self) -> None:
        given = [value is not None for value in (self.atol, self.rtol, self.within)]
        if not (all(given) if self.max_error is None else not any(given)):
            raise ValueError("Give either 'max_error', or all of 'atol', 'rtol' and 'within'")

    @property
    def limit(self) -> float:
        """The most that a reading may be: the error, or the share of elements outside the tolerance."""
        return self.max_error or round(1 - (self.within or 1), 12)

    @property
    def measure(self) -> str:
        return "error" if self.max_error else "share outside tolerance"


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


class Contract(Record):
    format: int
    version: Version
    gate: ErrorGate
    cases: Annotated[dict[Name, Parameters], Meta(min_length=1)]
    small: dict[Name, Parameters] = {}
    """The cases that the CPU runs."""
    description: str = ""
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    seed: Annotated[int, Meta(ge=0)] = 0
    reset_output: bool = False
    """Whether the output is zeroed inside every timed call."""
    matrix: bool = False
    """Whether the task is a matrix product, so that each case must compile to matrix instructions."""
    replays: dict[Name, Annotated[list[str], Meta(min_length=1)]] = {}
    """Named groups of operands. Each adds a check in which just those operands get new values."""
    timing: Timing = Timing()
    earlier: list[EarlierContract] = []

    def __post_init__(self) -> None:
        if twice := self.cases.keys() & self.small.keys():
            raise ValueError(f"The case '{min(twice)}' is in both [cases] and [small]")
        versions = [old.version for old in self.earlier]
        if len(set(versions)) < len(versions) or any(version >= self.version for version in versions):
            raise ValueError("Each [[earlier]] needs a version of its own, below the contract's")

    @property
    def gates(self) -> dict[int, ErrorGate]:
        return {old.version: old.gate for old in self.earlier} | {self.version: self.gate}

    def at(self, version: int) -> "Contract":
        """Return the contract as it was at an earlier version."""
        earlier = [old for old in self.earlier if old.version < version]
        return replace(self, version=version, gate=self.gates[version], earlier=earlier)


class Fault(Record):
    """A failure that no tolerance excuses, such as a crash or a write out of bounds."""

    code: str
    message: str


Reading = float | Fault


class Observation(Record):
    """One check of one case, with a reading for each try."""

    check: str
    readings: list[Reading]
    exact: bool = False
    """Whether the answer must be exact. Each reading is then the share of elements that differ."""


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
