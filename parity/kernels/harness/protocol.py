"""What parity and a role's process say to each other: the job, then a line for each step, each with one reply."""

from parity.schema.codec import Record, Sha256
from parity.schema.kernel import CaseRun, Contract, Fault, Machine
from parity.schema.row import Backend

LOAD, TIME, FINISH = b":load", b":time", b":finish"
"""Every other step is the name of a case to check. TIME times the case that was checked last."""

FINISHED = "parity: every case was called"
"""What the program under a tool says last."""

REPEATS = "repeats"
"""How the name of each check that `--repeat` adds begins."""


class RoleJob(Record):
    root: str
    folder: str
    contract: Contract
    file: str
    function: str | None
    backend: Backend
    seed: int
    repeat: int = 0


class WorkerReply(Record):
    """Any answer from another process may be an error instead."""

    bad_input: str | None = None
    cannot_run: str | None = None
    did_not_start: bool = False
    """What cannot run lacks a library, and not a device."""


class RoleReply(WorkerReply):
    machine: Machine | None = None
    pid: int = 0
    case: CaseRun | None = None
    timeable: bool = False
    fault: Fault | None = None
    unimplemented: bool = False
    imported: dict[str, Sha256] = {}
