"""What a run does to its target's findings: it opens one, joins one, or closes them."""

import itertools
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.closings import why_not_fixed
from parity.review.policy.fixes import fix_of, unlanded_sources, why_failure_returned
from parity.review.policy.permissions import valid_approvals
from parity.review.policy.state import open_findings
from parity.review.policy.symptoms import is_same_failure, symptoms_of, worst_drift
from parity.review.policy.uncovered import committed_inputs, uncovered_inputs
from parity.schema.codec import FORMAT, digest, now
from parity.schema.receipt import Receipt
from parity.schema.review import Closing, Failure, StoredEvent
from parity.workspace.root import Workspace

_NOT_RECORDED = "the run was not recorded"


@dataclass(frozen=True, slots=True)
class FindingOutcome:
    finding: str | None = None
    failure: Literal["new", "known", "changed"] | None = None
    closed: list[str] = field(default_factory=list)
    not_closed: dict[str, str] = field(default_factory=dict)
    """Why a pass left each of these findings open."""
    closable: list[str] = field(default_factory=list)
    """The findings that this pass would have closed, had it been recorded."""
    returned: str | None = None
    """Why a failure that matches its open finding is still not known: it seems to have been fixed, and come back."""


def approvals_for(log: WorkingEventLog, row: str, target: str) -> list[str]:
    """Return the IDs of the approved diagnoses' reviews for a target, which a receipt records before its run."""
    states = open_findings(log, row, target)
    return sorted(approval.review.id for state in states for approval in valid_approvals(log, state.finding))


def update_findings(workspace: Workspace, stored: StoredReceipt, *, record: bool = True) -> FindingOutcome:
    """Record what a run means for its target's findings. Without `record`, only return it."""
    with workspace.locked() if record else nullcontext():
        log = WorkingEventLog(workspace)
        if stored.receipt.verdict == "fail":
            return _record_failure(log, stored, record)
        return _record_pass(log, stored, record)


def _record_failure(log: WorkingEventLog, stored: StoredReceipt, record: bool) -> FindingOutcome:
    receipt = stored.receipt
    others = [state.finding for state in open_findings(log, receipt.row, receipt.target)]
    if known := next((finding for finding in others if is_same_failure(finding, receipt)), None):
        returned = why_failure_returned(log, known, receipt, log.head)
        if record:
            _join(log, known, stored)
        return FindingOutcome(known.id, "changed" if returned else "known", returned=returned)
    for finding in log.findings.values():
        if any(failure.receipt == stored.id for failure in finding.failures):
            return FindingOutcome(finding.id, "known")  # an old receipt, ingested again after its finding was closed
    kind: Literal["new", "changed"] = "changed" if others else "new"
    if not record:
        return FindingOutcome(None, kind)
    name = _new_name(log, receipt)
    _write_failure(log, name, stored, [each.id for each in log.approved_revisions(receipt.inputs)], joins=False)
    return FindingOutcome(name, kind)


def _join(log: WorkingEventLog, finding: Finding, stored: StoredReceipt) -> None:
    """Add a failure to its finding if it has a new build or platform. Only a new build can disprove a diagnosis."""
    receipt = stored.receipt
    if receipt.build not in {failure.build for failure in finding.failures}:
        # A run on another machine may come from before an approval that is here by now, so the receipt says which.
        _write_failure(log, finding.id, stored, receipt.approvals, joins=True)
    elif receipt.identity.platform not in {failure.platform for failure in finding.failures}:
        _write_failure(log, finding.id, stored, [], joins=True)


def _new_name(log: WorkingEventLog, receipt: Receipt) -> str:
    """Return an unused ID that follows from the symptoms, so that two branches give one failure the same ID."""
    row, target, symptoms = receipt.row, receipt.target, symptoms_of(receipt)
    names = (f"{row}-{target}-{digest([row, target, symptoms, number])[:6]}" for number in itertools.count())
    return next(name for name in names if name not in log.findings)


def _write_failure(log: WorkingEventLog, name: str, stored: StoredReceipt, follows: list[str], *, joins: bool) -> None:
    receipt = stored.receipt
    failure = Failure(
        name,
        receipt.row,
        receipt.target,
        stored.id,
        symptoms_of(receipt),
        receipt.identity.platform,
        receipt.build,
        receipt.inputs,
        committed=committed_inputs(log, receipt),
        anchored=receipt.judgement.against == "anchor",
        drift=worst_drift(receipt),
        joins=joins,
        unlanded=unlanded_sources(log, receipt, log.fork),
        format=FORMAT,
        created=receipt.created,
        follows=follows,
    )
    write_event(log.workspace, StoredEvent.of(name, failure), [stored])


def _record_pass(log: WorkingEventLog, stored: StoredReceipt, record: bool) -> FindingOutcome:
    receipt, closed, not_closed = stored.receipt, [], {}
    for state in open_findings(log, receipt.row, receipt.target):
        if reason := _close(log, state.finding, stored, record):
            not_closed[state.finding.id] = reason
        else:
            closed.append(state.finding.id)
    closable = [name for name, reason in not_closed.items() if reason == _NOT_RECORDED]
    return FindingOutcome(next(iter([*not_closed, *closed]), None), None, closed, not_closed, closable)


def _close(log: WorkingEventLog, finding: Finding, stored: StoredReceipt, record: bool) -> str | None:
    """Close a finding with a passing run, or return why it stays open."""
    receipt, reasons = stored.receipt, []
    for approval in valid_approvals(log, finding):
        reason = why_not_fixed(log, finding, approval, receipt, is_new=True) or _why_inputs_are_uncovered(log, receipt)
        if reason:
            reasons.append(reason)
        elif not record:
            return _NOT_RECORDED
        else:
            fix = fix_of(log, finding, receipt, is_product_fault=approval.diagnosis.event.cause == "product")
            closing = Closing(finding.id, approval.review.id, stored.id, fix, format=FORMAT, created=now())
            write_event(log.workspace, StoredEvent.of(finding.id, closing), [stored])
            return None
    return reasons[0] if reasons else "it has no approved diagnosis"


def _why_inputs_are_uncovered(log: WorkingEventLog, receipt: Receipt) -> str | None:
    """Name an uncommitted edit that the run used without approval, even if the failure was recorded with it too."""
    keys = uncovered_inputs(log, receipt)
    return f"the run used an edit of {keys[0]} that no approved revision covers" if keys else None


def discard(workspace: Workspace, name: str) -> None:
    """Drop an uncommitted finding. Its folder moves to .parity/discarded/ in one step, so nothing is lost."""
    with workspace.locked():
        log = WorkingEventLog(workspace)
        folder = f"findings/{log.finding(name).id}"
        repository = workspace.repository
        if log.head and repository and repository.ever_committed("HEAD", [repository.prefix + folder]):
            raise BadInput(f"{name} is committed, so it stays until it is closed: `parity diagnose {name} --help`.")
        if any(name in stored.event.findings for stored in log.revisions):
            raise BadInput(f"a revision names {name}, so it stays until it is closed.")
        (kept := workspace.state / "discarded").mkdir(exist_ok=True)
        (workspace.root / folder).rename(kept / f"{name}-{os.urandom(3).hex()}")
        if repository:
            unstage = ("rm", "-r", "--cached", "--force", "--quiet", "--ignore-unmatch")
            repository.git(*unstage, "--", repository.prefix + folder)
