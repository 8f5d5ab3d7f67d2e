"""What one job came to, and the exit status that follows from it."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Literal

from parity.errors import BAD_INPUT, CANNOT_RUN, FAILED, OK, BadInput, CannotRun, DidNotStart, Lost
from parity.review.actions.findings import FindingOutcome
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.judgement import Verdict
from parity.store.workspace.job import JobSpec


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
    if (target.reported_by and result.stored) or (
        asked_cases and target.cases and not {*asked_cases} & {*target.cases}
    ):
        return result
    is_required = target.required or isinstance(result.error, DidNotStart)
    if target.backend in required_backends or (has_device and is_required):
        return replace(result, missing="required")
    return replace(result, missing="expected") if has_device and not outside_image else result
