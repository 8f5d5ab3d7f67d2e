"""What differs between the kinds of row, such as a model and a kernel. Nothing else asks which kind a row is.

To add a kind, subclass `RowKind` in a module of its own and name it in `ROW_KINDS`. A row then chooses it with
`kind = "NAME"`, and keeps its settings in `[options]`. The guard loads that module with neither NumPy nor torch
installed, so it imports them only inside the methods that run a job.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

from parity.errors import unknown
from parity.store.records.job import Measurement
from parity.store.records.judgement import Problem
from parity.store.records.kernel_report import CaseTiming
from parity.store.records.keys import Key
from parity.store.records.receipt import Identity, Receipt
from parity.store.records.row import Row
from parity.store.workspace.items import Items, item
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import Tree

ROW_KINDS = {
    "model": "parity.run.rows.model:ModelRow",
    "kernel": "parity.kernels.row_kind:KernelRow",
}


@dataclass(frozen=True, slots=True)
class DoctorCheck:
    name: str
    state: Literal["ok", "missing", "broken", "warning"]
    detail: str


class RowKind(ABC):
    has_goldens: ClassVar[bool] = False
    """Whether the row is held to golden token IDs, so that it can be captured, anchored and explained.

    Only `rows.py` asks, as it reads a row. Other code calls a method of the kind, or looks at the run in hand.
    """
    has_timings: ClassVar[bool] = False
    """Whether `timings` may find any, for which a report must read a passing run's whole receipt."""
    rests_on_repository: ClassVar[bool] = True
    """Whether a change anywhere in the repository makes a pass stale, for a target that names no `sources`."""
    starts_own_processes: ClassVar[bool] = False
    """Whether `measure` sets up the GPU's environment and the profiler itself, for the processes that it starts."""

    @abstractmethod
    def measure(self, job: JobSpec) -> Measurement:
        """Run the target and judge it, writing nothing. Raise CannotRun if nothing could be run."""

    @abstractmethod
    def why_receipt_is_invalid(self, job: JobSpec, receipt: Receipt) -> str | None:
        """Judge a receipt from another machine again, and return how it claims more than it shows."""

    def protected_values(self, tree: Tree, path: str, name: str, row: Row) -> Items:
        """Return the values that the row's verdicts rest on, apart from its targets. One must be its `pin`."""
        return {Key.of("pin", name): item(path, {"kind": row.kind, "options": row.options})}

    def reads(self, row: Row, path: str) -> bool:
        """Return whether a file under specs/ may hold some of the row's protected values."""
        return True

    def changed_files(self, job: JobSpec, ran: Identity) -> list[str]:
        """Return what has changed since a run among the files under test that only this kind knows of."""
        return []

    def tested_sources(self, tree: Tree, pin: dict[str, Any], ran: Identity) -> dict[str, str]:
        """Return the SHA-256 of each source file that a run is known to have tested, by its path in the workspace."""
        return {}

    def problem_detail(self, receipt: Receipt, problem: Problem, normalize: Callable[[str], str]) -> str | None:
        """Return what tells a problem from others with the same code. `normalize` drops what varies between runs."""
        is_broken_limit = problem.code in {check.name for check in receipt.judgement.checks}
        return None if is_broken_limit else normalize(problem.message)

    def withdraws_pass(self, job: JobSpec) -> bool:
        """Return whether the target's last pass stops counting if this job cannot run."""
        return False

    def readiness(self, workspace: Workspace, name: str, row: Row) -> Iterable[DoctorCheck]:
        """Return what `doctor` says of a row. Raise a ParityError if the row is broken."""
        return []

    def check_row(self, row: Row, keys: set[str], where: str) -> None:  # noqa: B027
        """Raise BadInput if a row lacks something that this kind needs. `keys` are those that its file spells out."""

    def receipt_lines(self, receipt: Receipt) -> list[str]:
        """Return lines to print below a run's verdict."""
        return []

    def receipt_json(self, receipt: Receipt) -> dict[str, Any]:
        """Return keys to add to a run's JSON."""
        return {}

    def timings(self, receipt: Receipt) -> list[CaseTiming]:
        """Return the times that the HTML report should chart."""
        return []

    def compile_states(self, workspace: Workspace, row: Row) -> dict[str, str]:
        """Return, by architecture, whether the row's code last compiled. That bears on no status."""
        return {}


def kind_name(subject: Row | Receipt) -> str:
    """Return the kind of a row, or of the row that a receipt is of. Models and kernels need no `kind` key."""
    return subject.kind or ("kernel" if subject.kernel else "model")


def lacks_shapes(receipt: Receipt) -> bool:
    """Return whether a run speaks for a whole kernel target but drew no shapes, as in the first releases."""
    return receipt.kernel is not None and receipt.kernel.shape_seed is None and not receipt.partial


def kind_of(subject: Row | Receipt, where: str = "") -> RowKind:
    name = kind_name(subject)
    if name not in ROW_KINDS:
        raise unknown("kind of row", name, ROW_KINDS, where)
    return _load(ROW_KINDS[name])


@cache
def _load(name: str) -> RowKind:
    kind: RowKind = resolve_name(name)()
    return kind
