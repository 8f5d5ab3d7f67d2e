"""Running targets, recording what they show, and the exit status that follows."""

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from parity.errors import BAD_INPUT, CANNOT_RUN, FAILED, OK, BadInput, CannotRun, DidNotStart, Lost, worst
from parity.host.files import write_atomic
from parity.host.machine import has_device
from parity.ledger import receipts
from parity.ledger.receipts import StoredReceipt
from parity.review.desk import WorkingEventLog
from parity.review.findings import FindingOutcome, approvals_for, update_findings
from parity.schema.receipt import Receipt, Verdict
from parity.workflows.measure import RunOptions
from parity.workflows.plan import JobSpec
from parity.workflows.runtime_binding import DIAGNOSTIC
from parity.workflows.runtime_job import measure_job
from parity.workflows.status import Status, overview
from parity.workspace import outputs
from parity.workspace.root import Workspace

REPORTED = "the dump matches, but it is somebody else's report. Only a run of the engine can pass."

Pending = tuple[JobSpec, Callable[[], Receipt]]
"""A task, and a call that gives its receipt or raises the reason why there is none."""


@dataclass(frozen=True, slots=True, eq=False)
class RunResult:
    """One target's run. Without a receipt, `reason` says why there was none."""

    row: str
    target: str | None
    sealed: StoredReceipt | None = None
    outcome: FindingOutcome = field(default_factory=FindingOutcome)
    reason: str | None = None
    error: CannotRun | BadInput | None = None
    historical: bool = False
    """--resume took it from an earlier run."""
    not_reused: str | None = None
    """Why --resume ran it again."""
    stale: list[str] = field(default_factory=list)
    """For a pass from elsewhere, what differs here from what it tested."""
    unsaved: str | None = None
    """Why the receipt or the finding could not be written."""
    missing: Literal["required", "expected"] | None = None
    """It gave no verdict although it had to, or although its device is here."""

    @property
    def verdict(self) -> Verdict:
        return self.sealed.receipt.verdict if self.sealed and not self.stale else "not-run"

    @property
    def bad_input(self) -> bool:
        return isinstance(self.error, BadInput)

    @property
    def lost(self) -> bool:
        return isinstance(self.error, Lost)

    @property
    def closings(self) -> list[str]:
        """The findings that this pass closed, or would have closed if it had been recorded."""
        return [*self.outcome.closed, *self.outcome.closable]

    def exit_status(self, *, allow_known: bool) -> int:
        """Return what this run alone adds to a command's exit status."""
        if self.verdict == "fail":
            return OK if allow_known and self.outcome.failure == "known" else FAILED
        if self.bad_input or self.unsaved:
            return BAD_INPUT
        # CI throws its checkout away. The finding would stay open on the trunk, and excuse the bug if it came back.
        if allow_known and self.closings:
            return FAILED
        inconclusive = self.sealed and self.sealed.receipt.judgement.inconclusive
        return CANNOT_RUN if inconclusive or self.lost or self.stale or self.missing == "required" else OK


def run_target(workspace: Workspace, task: JobSpec, options: RunOptions) -> Receipt:
    """Measure and judge, writing nothing."""
    return under_approvals(WorkingEventLog(workspace), task, lambda: measure_job(workspace, task, options))


def under_approvals(desk: WorkingEventLog, task: JobSpec, work: Callable[[], Receipt]) -> Receipt:
    """The receipt of `work`, naming the approvals that stood in `desk`, which was read before the run began."""
    approvals = approvals_for(desk, task.row_name, task.target_name)
    return replace(work(), approvals=approvals)


def record(
    workspace: Workspace, receipt: Receipt | StoredReceipt, *, findings: bool = True, origin: receipts.Origin = "here"
) -> RunResult:
    """Put a receipt in the ledger and, with `findings`, let it open, join or close one."""
    sealed = receipt if isinstance(receipt, StoredReceipt) else receipts.seal(receipt)
    only_reported = sealed.receipt.reported and sealed.receipt.verdict == "not-run"
    outcome, unsaved = None, None
    try:
        # The finding comes first: an interruption must not leave a failure that the next green run erases.
        outcome = update_findings(workspace, sealed, record=findings)
        receipts.store(workspace, sealed, origin=origin)
    except OSError as error:
        outcome, unsaved = outcome or update_findings(workspace, sealed, record=False), _write_error(error)
    reason = REPORTED if only_reported else None
    return RunResult(sealed.receipt.row, sealed.receipt.target, sealed, outcome, reason, unsaved=unsaved)


def _write_error(error: OSError) -> str:
    return f"cannot write{f' {error.filename}' if error.filename else ''}: {error.strerror}"


def attempt(task: JobSpec, work: Callable[[], RunResult]) -> RunResult:
    """One target's trouble never stops the others."""
    try:
        return work()
    except (CannotRun, BadInput) as error:
        # Whoever described the target may have said what it needs, or what to try in its place.
        reason = str(error) if isinstance(error, BadInput | Lost) else f"{error} {task.target.description}".rstrip()
        return RunResult(task.row_name, task.target_name, reason=reason, error=error)


def mark_missing(
    task: JobSpec, result: RunResult, required_backends: Collection[str] = (), device_here: bool | None = None
) -> RunResult:
    """Note whether a target that gave no verdict that counts was required, or could have been expected, to give one."""
    target, labels = task.target, result.sealed.receipt.labels if result.sealed else []
    outside_its_image = result.verdict == "pass" and any(label.startswith(DIAGNOSTIC) for label in labels)
    # Nobody can run a reported dump, so nobody can be required to.
    if (
        (result.verdict != "not-run" and not outside_its_image)
        or result.bad_input
        or (target.reported and result.sealed)
    ):
        return result
    device_here = has_device(target.backend) if device_here is None else device_here
    if target.backend in required_backends or (
        device_here and (target.required or isinstance(result.error, DidNotStart))
    ):
        return dataclasses.replace(result, missing="required")
    return dataclasses.replace(result, missing="expected") if device_here and not outside_its_image else result


def run_task(workspace: Workspace, task: JobSpec, options: RunOptions, *, findings: bool = True) -> RunResult:
    result = attempt(task, lambda: record(workspace, run_target(workspace, task, options), findings=findings))
    return mark_missing(task, result)


def export(workspace: Workspace, result: RunResult, folder: Path) -> RunResult:
    if result.sealed:
        try:
            write_atomic(path := folder / result.verdict / f"{result.sealed.id}.json", result.sealed.data)
        except OSError as error:
            return dataclasses.replace(result, unsaved=_write_error(error))
        outputs.remember(workspace, [path])
    return result


@dataclass(frozen=True, slots=True)
class RunSummary:
    results: list[RunResult]
    rows: dict[str, Status]
    self_reviewed: bool
    allow_known: bool = False

    @classmethod
    def of(cls, workspace: Workspace, results: list[RunResult], *, allow_known: bool = False) -> "RunSummary":
        seen = overview(workspace, list(dict.fromkeys(result.row for result in results)))
        rows = {row.row: row.status for row in seen.rows}
        # A failure that could not be saved is in no ledger.
        rows |= {result.row: "failing" for result in results if result.unsaved and result.verdict == "fail"}
        return cls(results, rows, seen.self_review, allow_known)

    def exit_status(self, *, each_must_run: bool, each_row_must_run: bool = False, alone: bool = False) -> int:
        """With `alone`, only these runs count, whatever the rest of their rows do."""
        statuses = [result.exit_status(allow_known=self.allow_known) for result in self.results]
        if not (self.allow_known or alone) and "failing" in self.rows.values():
            statuses.append(FAILED)
        ran = [result.row for result in self.results if result.verdict != "not-run"]
        missing = len(ran) < len(self.results) if each_must_run else each_row_must_run and self.rows.keys() - ran
        return worst([*statuses, CANNOT_RUN if missing or not ran else OK])
