"""What the kernel harness and its tools observe, and the finalized report of a run."""

import re
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from parity.store.records.codec import FORMAT, Name, Record, Sha256, digest
from parity.store.records.judgement import Check, Problem, Verdict
from parity.store.records.kernel_contract import EXACT, OUT, Contract, ErrorGate, Fault, Reading, Version
from parity.store.records.row import Argv, Backend

Pattern = Annotated[str, Meta(min_length=1)]
Role = Literal["baseline", "candidate"]
PlantedFault = Literal["zeros", "constant", "shift", "scale", "tail", "no-update"]

_STRAY_WRITES = ("out-of-bounds", "input-changed")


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
    launches: int = 0
    """How many launches were compared with each other."""
    refused: str | None = None
    """The error with which the role turned down a shape that the contract does not promise."""
    torch_products: list[str] = []
    """The matrix products that the role left to torch."""
    only_torch: bool = False
    """Whether torch's own operators computed every output."""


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
    more_cases: list[str] = []
    """The cases that were checked but not timed: drawn shapes, and on a GPU the small cases."""
    shape_seed: int | None = None
    """The seed of the drawn shapes, if any were to be drawn."""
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
