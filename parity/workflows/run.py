"""Running targets, recording what they show, and the exit status that follows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BAD_INPUT, CANNOT_RUN, FAILED, OK, BadInput, CannotRun, Lost, worst
from parity.host.files import write_atomic
from parity.ledger import receipts
from parity.ledger.receipts import Sealed
from parity.review.desk import Desk
from parity.review.findings import Outcome, approvals_for, settle
from parity.schema.receipt import Receipt, Verdict
from parity.workflows.measure import Options
from parity.workflows.plan import Task
from parity.workflows.runtime_job import measure_job
from parity.workflows.status import Status, overview
from parity.workspace.root import Workspace

REPORTED = "the dump matches, but it is somebody else's report. Only a run of the engine can pass."

Pending = tuple[Task, Callable[[], Receipt]]
"""A task, and a call that gives its receipt or raises the reason why there is none."""


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """One target's run. Without a receipt, `reason` says why there was none."""

    row: str
    target: str | None
    sealed: Sealed | None = None
    outcome: Outcome = field(default_factory=Outcome)
    reason: str | None = None
    bad_input: bool = False
    lost: bool = False
    historical: bool = False
    """--resume took it from an earlier run."""
    not_reused: str | None = None
    """Why --resume ran it again."""

    @property
    def verdict(self) -> Verdict:
        return self.sealed.receipt.verdict if self.sealed else "not-run"


def run_target(workspace: Workspace, task: Task, options: Options) -> Receipt:
    """Measure and judge, writing nothing."""
    return under_approvals(Desk(workspace), task, lambda: measure_job(workspace, task, options))


def under_approvals(desk: Desk, task: Task, work: Callable[[], Receipt]) -> Receipt:
    """The receipt of `work`, naming the approvals that stood in `desk`, which was read before the run began."""
    approvals = approvals_for(desk, task.row_name, task.target_name)
    return replace(work(), approvals=approvals)


def record(workspace: Workspace, receipt: Receipt | Sealed, *, findings: bool = True) -> Result:
    """Put a receipt in the ledger and, with `findings`, let it open, join or close one."""
    sealed = receipt if isinstance(receipt, Sealed) else receipts.seal(receipt)
    row, target = sealed.receipt.row, sealed.receipt.target
    # The finding comes first: an interruption must not leave a failure that the next green run erases.
    outcome = settle(workspace, sealed, record=findings)
    receipts.store(workspace, sealed)
    only_reported = sealed.receipt.reported and sealed.receipt.verdict == "not-run"
    return Result(row, target, sealed, outcome, REPORTED if only_reported else None)


def attempt(task: Task, work: Callable[[], Result]) -> Result:
    """One target's trouble never stops the others."""
    try:
        return work()
    except (CannotRun, BadInput) as error:
        bad_input, lost = isinstance(error, BadInput), isinstance(error, Lost)
        # Whoever described the target may have said what it needs, or what to try in its place.
        reason = str(error) if bad_input or lost else f"{error} {task.target.description}".rstrip()
        return Result(task.row_name, task.target_name, reason=reason, bad_input=bad_input, lost=lost)


def run_task(workspace: Workspace, task: Task, options: Options, *, findings: bool = True) -> Result:
    return attempt(task, lambda: record(workspace, run_target(workspace, task, options), findings=findings))


def export(result: Result, folder: Path) -> None:
    if result.sealed:
        write_atomic(folder / result.verdict / f"{result.sealed.id}.json", result.sealed.data)


@dataclass(frozen=True, slots=True)
class Summary:
    results: list[Result]
    rows: dict[str, Status]
    self_reviewed: bool

    @classmethod
    def of(cls, workspace: Workspace, results: list[Result]) -> "Summary":
        seen = overview(workspace, list(dict.fromkeys(result.row for result in results)))
        return cls(results, {row.row: row.status for row in seen.rows}, seen.self_review)

    def exit_status(self, *, each_must_run: bool, each_row_must_run: bool = False, allow_known: bool = False) -> int:
        statuses = [BAD_INPUT for result in self.results if result.bad_input]
        statuses += [CANNOT_RUN for result in self.results if result.lost]
        failures = [result for result in self.results if result.verdict == "fail"]
        if allow_known:
            statuses += [FAILED for result in failures if result.outcome.failure != "known"]
        elif failures or "failing" in self.rows.values():
            statuses.append(FAILED)
        ran = [result.row for result in self.results if result.verdict != "not-run"]
        missing = len(ran) < len(self.results) if each_must_run else each_row_must_run and self.rows.keys() - ran
        return worst([*statuses, CANNOT_RUN if missing or not ran else OK])
