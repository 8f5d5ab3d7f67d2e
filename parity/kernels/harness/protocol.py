"""What parity and a role's process say to each other: the job, then a line for each step, each with one reply."""

from parity.schema.codec import Record, Sha256
from parity.schema.kernel import CaseRun, Contract, Fault, Machine
from parity.schema.row import Backend

LOAD, FINISH = b":load", b":finish"
"""Every other step is a case's name."""

REPEATS = "repeats"
"""How the name of each check that `--repeat` adds begins."""


class Job(Record):
    root: str
    folder: str
    contract: Contract
    file: str
    function: str | None
    backend: Backend
    seed: int
    repeat: int = 0


class Reply(Record):
    machine: Machine | None = None
    pid: int = 0
    case: CaseRun | None = None
    fault: Fault | None = None
    unimplemented: bool = False
    imported: dict[str, Sha256] = {}
    bad_input: str | None = None
    cannot_run: str | None = None
