"""The messages between parity and a role's process: the job, and then one request and one reply for each step."""

from typing import Literal

from parity.store.records.codec import Record, Sha256
from parity.store.records.kernel_contract import Contract, Fault
from parity.store.records.kernel_report import CaseRun, Machine
from parity.store.records.row import Backend

LOAD, TIME, FINISH = b":load", b":time", b":finish"
"""Every other step is the name of a case to check. TIME times the case that was checked last."""

FINISHED = "parity: every case was called"
"""The last line that the program under a tool prints."""

REPEATS = "repeats"
"""The prefix of the name of each check that `--repeat` adds."""

CHOICE = "autotuner set to"
"""The prefix of the name of each check in which an autotuner is held to one of its configurations."""

ALLOCATIONS = "own allocations"
"""The check in which the tensors that a kernel allocates are guarded like the harness's own."""

SCALED = "scaled"
"""The prefix of the name of each check in which an operand is made large or small."""

SOAK = "many launches"
"""The check in which launches on the same inputs are compared with each other."""

LEAST_LAUNCHES = 3000
"""The length of that check on each listed case. It catches a fault in one launch of 1,000 with 95% confidence."""


class RoleJob(Record):
    """What a role's process runs: a kernel's `file`, the task's `folder` and the workspace's `root`."""

    root: str
    folder: str
    contract: Contract
    file: str
    function: str | None
    backend: Backend
    seed: int
    repeat: int = 0
    launches: int = 0
    """How many launches to compare with each other on each case."""
    untimed: list[str] = []
    """The cases that get the checks of their values, but no timing and no checks for caches."""
    part: Literal["baseline", "candidate", "peer"] = "candidate"
    """A baseline's operands are not scaled, and only a peer may prepare its inputs."""


class WorkerReply(Record):
    """The fields by which any worker's reply can report an error."""

    bad_input: str | None = None
    cannot_run: str | None = None
    did_not_start: bool = False
    """Whether `cannot_run` is about a missing library, and not a missing device."""


class RoleReply(WorkerReply):
    machine: Machine | None = None
    pid: int = 0
    case: CaseRun | None = None
    timeable: bool = False
    fault: Fault | None = None
    unimplemented: bool = False
    imported: dict[str, Sha256] = {}
