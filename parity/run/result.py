"""What each job came to, where the rows now stand, and the command's exit status."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from parity.errors import BAD_INPUT, CANNOT_RUN, FAILED, OK, BadInput, CannotRun, DidNotStart, Lost, worst
from parity.review.actions.findings import FindingOutcome
from parity.run.status.overview import Status, overview
from parity.store.host import actions
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.judgement import Verdict
from parity.store.records.keys import Key
from parity.store.workspace.goldens import quantized_path
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace

BISECT_SKIP = 125
"""The exit status with which `git bisect run` skips a commit."""

MustRun = Literal["each target", "each row", "any target"]
"""What must have given a verdict for the exit status to be 0."""


@dataclass(frozen=True, slots=True, eq=False)
class RunResult:
    """One target's run. Without a receipt, `reason` says why there was none."""

    row: str
    target: str | None
    stored: StoredReceipt | None = None
    outcome: FindingOutcome = field(default_factory=FindingOutcome)
    reason: str | None = None
    error: CannotRun | BadInput | None = None
    historical: bool = False
    """Whether --resume took it from an earlier run."""
    not_reused: str | None = None
    """Why --resume ran it again."""
    stale: list[str] = field(default_factory=list)
    """For a pass from another machine, what differs here from what it tested."""
    unsaved: str | None = None
    """Why the receipt or the finding could not be written."""
    missing: Literal["required", "expected"] | None = None
    """Set where it gave no verdict although it had to, or although its device is present."""

    @classmethod
    def without_receipt(cls, job: JobSpec, error: CannotRun | BadInput) -> "RunResult":
        # Whoever described the target may have said what it needs, or what to try in its place.
        reason = str(error) if isinstance(error, BadInput | Lost) else f"{error} {job.target.description}".rstrip()
        return cls(job.row_name, job.target_name, reason=reason, error=error)

    @property
    def verdict(self) -> Verdict:
        return self.stored.receipt.verdict if self.stored and not self.stale else "not-run"

    @property
    def bad_input(self) -> bool:
        return isinstance(self.error, BadInput)

    @property
    def lost(self) -> bool:
        return isinstance(self.error, Lost)

    def exit_status(self, *, allow_known: bool) -> int:
        """Return what this run alone adds to a command's exit status."""
        if self.verdict == "fail":
            return OK if allow_known and self.outcome.failure == "known" else FAILED
        if self.bad_input or self.unsaved:
            return BAD_INPUT
        # CI throws its checkout away. The finding would stay open on the trunk, and excuse the bug if it came back.
        if allow_known and self.outcome.mended:
            return FAILED
        inconclusive = self.stored and self.stored.receipt.judgement.inconclusive
        return CANNOT_RUN if inconclusive or self.lost or self.stale or self.missing == "required" else OK


def mark_missing(job: JobSpec, result: RunResult, required_backends: Collection[str], has_device: bool) -> RunResult:
    """Note whether a target that gave no verdict that counts was required, or could be expected, to give one."""
    target, asked_cases = job.target, job.options.cases
    outside_image = result.verdict == "pass" and bool(result.stored and result.stored.receipt.scope == "outside-image")
    if (result.verdict != "not-run" and not outside_image) or result.bad_input:
        return result
    # Nobody can run a reported dump, or a case that the target does not have.
    lacks_the_cases = asked_cases and target.cases and not {*asked_cases} & {*target.cases}
    if (target.reported and result.stored) or lacks_the_cases:
        return result
    is_required = target.required or isinstance(result.error, DidNotStart)
    if target.backend in required_backends or (has_device and is_required):
        return replace(result, missing="required")
    return replace(result, missing="expected") if has_device and not outside_image else result


@dataclass(frozen=True, slots=True)
class RunSummary:
    results: list[RunResult]
    rows: dict[str, Status]
    failing_targets: dict[str, list[str]]
    """By row, every target that is failing now, whether or not it was run."""
    self_reviewed: bool
    must_run: MustRun
    allow_known: bool = False
    only: bool = False
    """Whether only these runs count toward the exit status, whatever the rest of their rows do."""
    uncommitted_goldens: list[str] = field(default_factory=list)
    """The goldens of quantized targets that CI made itself, and will throw away."""

    @classmethod
    def of(
        cls,
        workspace: Workspace,
        results: list[RunResult],
        must_run: MustRun,
        *,
        allow_known: bool = False,
        only: bool = False,
    ) -> "RunSummary":
        seen = overview(workspace, list(dict.fromkeys(result.row for result in results)))
        rows = {row.row: row.status for row in seen.rows}
        # A failure that could not be saved is in no ledger.
        rows |= {result.row: "failing" for result in results if result.unsaved and result.verdict == "fail"}
        failing = {row.row: [each.target for each in row.targets if each.status == "failing"] for row in seen.rows}
        goldens = _uncommitted_goldens(workspace, results) if allow_known or actions.in_actions() else []
        return cls(results, rows, failing, seen.self_review, must_run, allow_known, only, goldens)

    @property
    def exit_status(self) -> int:
        statuses = [result.exit_status(allow_known=self.allow_known) for result in self.results]
        if self._has_failing_row() or self.uncommitted_goldens:
            statuses.append(FAILED)
        ran = [result.row for result in self.results if result.verdict != "not-run"]
        has_run = {
            "each target": len(ran) == len(self.results),
            "each row": self.rows.keys() <= {*ran},
            "any target": True,
        }
        return worst([*statuses, OK if ran and has_run[self.must_run] else CANNOT_RUN])

    @property
    def bisect_status(self) -> int:
        verdicts = {result.verdict for result in self.results}
        return FAILED if "fail" in verdicts else OK if verdicts == {"pass"} else BISECT_SKIP

    def _has_failing_row(self) -> bool:
        """With `only`, a target that passed still counts as failing while a finding of its own is open."""
        if self.allow_known:
            return False
        if not self.only:
            return "failing" in self.rows.values()
        counted = (each for each in self.results if not (each.stored and each.stored.receipt.scope == "trial"))
        return any(each.target in self.failing_targets.get(each.row, ()) for each in counted)


def _uncommitted_goldens(workspace: Workspace, results: list[RunResult]) -> list[str]:
    ran = [result.stored.receipt for result in results if result.stored]
    quantized = [run for run in ran if Key.of("quantized", run.row, run.target) in run.inputs]
    paths, repository = [quantized_path(run.row, run.target) for run in quantized], workspace.repository
    return [path for path in paths if repository and not repository.git("ls-files", "--", repository.prefix + path)]
