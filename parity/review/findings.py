"""What a run does to the findings of its target: open, join or close."""

import itertools
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt
from parity.review.chains import approved_links
from parity.review.closings import why_not_fixed
from parity.review.fixes import fix_of, unlanded_sources, why_it_returned
from parity.review.log.event_log import Finding
from parity.review.log.events import StoredEvent, write_event
from parity.review.permits import standing_approvals
from parity.review.state import open_findings
from parity.review.symptoms import symptoms_of
from parity.review.working_log import WorkingEventLog
from parity.schema.changes import changed_keys
from parity.schema.codec import FORMAT, digest, now
from parity.schema.receipt import Receipt
from parity.schema.review import Closing, Failure
from parity.workspace.items import inputs_of
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace

_SAME_DRIFT = 2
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


def _drift(receipt: Receipt) -> float | None:
    """The worst breach of a limit, as a multiple of it."""
    return max((round(check.used, 3) for check in receipt.judgement.checks if check.used > 1), default=None)


def is_same(finding: Finding, receipt: Receipt) -> bool:
    """The same symptoms in the cases that ran, and no limit broken by much more than before."""
    # The receipt is read again, since a stored failure may lack the details of its symptoms.
    opening = finding.opening_receipt()
    expected = set(symptoms_of(opening) if opening else finding.first.symptoms)
    if receipt.partial:
        judgement = receipt.judgement
        ran = {None, *(each.case for each in judgement.prompts), *(each.case for each in judgement.problems)}
        expected = {symptom for symptom in expected if symptom.case in ran}
    worse = (_drift(receipt) or 0) > _SAME_DRIFT * (finding.first.drift or float("inf"))
    return expected == set(symptoms_of(receipt)) and not worse


def approvals_for(desk: WorkingEventLog, row: str, target: str) -> list[str]:
    states = open_findings(desk, row, target)
    return sorted(approval.review.id for state in states for approval in standing_approvals(desk, state.finding))


def update_findings(workspace: Workspace, sealed: StoredReceipt, *, record: bool = True) -> FindingOutcome:
    """Without `record`, say what the run means and write nothing."""
    with workspace.locked() if record else nullcontext():
        desk = WorkingEventLog(workspace)
        if sealed.receipt.verdict == "fail":
            return _failed(desk, sealed, record)
        return _passed(desk, sealed, record)


def _failed(desk: WorkingEventLog, sealed: StoredReceipt, record: bool) -> FindingOutcome:
    receipt = sealed.receipt
    others = [state.finding for state in open_findings(desk, receipt.row, receipt.target)]
    if known := next((finding for finding in others if is_same(finding, receipt)), None):
        returned = why_it_returned(desk, known, receipt, desk.head)
        if record:
            _join(desk, known, sealed)
        return FindingOutcome(known.id, "changed" if returned else "known", returned=returned)
    for finding in desk.findings.values():
        if any(failure.receipt == sealed.id for failure in finding.failures):
            return FindingOutcome(finding.id, "known")  # an old receipt, ingested again after its finding was closed
    kind: Literal["new", "changed"] = "changed" if others else "new"
    if not record:
        return FindingOutcome(None, kind)
    name = _new_name(desk, receipt)
    _write_failure(desk, name, sealed, [each.id for each in desk.approved_revisions(receipt.inputs)], joins=False)
    return FindingOutcome(name, kind)


def _join(desk: WorkingEventLog, finding: Finding, sealed: StoredReceipt) -> None:
    """Only a new build or a new platform adds anything. Only a new build speaks against an approved diagnosis."""
    receipt = sealed.receipt
    if receipt.build not in {failure.build for failure in finding.failures}:
        # A run on another machine may come from before an approval that is here by now, so the receipt says which.
        _write_failure(desk, finding.id, sealed, receipt.approvals, joins=True)
    elif receipt.identity.platform not in {failure.platform for failure in finding.failures}:
        _write_failure(desk, finding.id, sealed, [], joins=True)


def _new_name(desk: WorkingEventLog, receipt: Receipt) -> str:
    """Two branches that meet the same failure arrive at the same name. One that comes back gets the next."""
    row, target, symptoms = receipt.row, receipt.target, symptoms_of(receipt)
    names = (f"{row}-{target}-{digest([row, target, symptoms, number])[:6]}" for number in itertools.count())
    return next(name for name in names if name not in desk.findings)


def _committed_inputs(desk: WorkingEventLog, receipt: Receipt) -> dict[str, str | None]:
    """HEAD's value of each input that the run had otherwise. A target that HEAD lacks has none."""
    try:
        items = row_items(desk.head, receipt.row) if desk.head else {}
    except BadInput:
        return {}
    if f"target:{receipt.row}/{receipt.target}" not in items:
        return {}
    head = inputs_of(items, receipt.row, receipt.target, receipt.identity.platform)
    return {key: head.get(key) for key in changed_keys(head, receipt.inputs)}


def _write_failure(desk: WorkingEventLog, name: str, sealed: StoredReceipt, follows: list[str], *, joins: bool) -> None:
    receipt = sealed.receipt
    failure = Failure(
        name,
        receipt.row,
        receipt.target,
        sealed.id,
        symptoms_of(receipt),
        receipt.identity.platform,
        receipt.build,
        receipt.inputs,
        committed=_committed_inputs(desk, receipt),
        anchored=receipt.judgement.against == "anchor",
        drift=_drift(receipt),
        joins=joins,
        unlanded=unlanded_sources(desk, receipt, desk.fork),
        format=FORMAT,
        created=receipt.created,
        follows=follows,
    )
    write_event(desk.workspace, StoredEvent.of(name, failure), [sealed])


def _passed(desk: WorkingEventLog, sealed: StoredReceipt, record: bool) -> FindingOutcome:
    receipt, closed, not_closed = sealed.receipt, [], {}
    for state in open_findings(desk, receipt.row, receipt.target):
        if reason := _close(desk, state.finding, sealed, record):
            not_closed[state.finding.id] = reason
        else:
            closed.append(state.finding.id)
    closable = [name for name, reason in not_closed.items() if reason == _NOT_RECORDED]
    return FindingOutcome(next(iter([*not_closed, *closed]), None), None, closed, not_closed, closable)


def _close(desk: WorkingEventLog, finding: Finding, sealed: StoredReceipt, record: bool) -> str | None:
    """Close a finding with a passing run, or say why it stays open."""
    receipt, reasons = sealed.receipt, []
    for approval in standing_approvals(desk, finding):
        if reason := why_not_fixed(desk, finding, approval, receipt, is_new=True) or _uncovered(desk, receipt):
            reasons.append(reason)
        elif not record:
            return _NOT_RECORDED
        else:
            fix = fix_of(desk, finding, receipt, is_product_fault=approval.diagnosis.event.cause == "product")
            closing = Closing(finding.id, approval.review.id, sealed.id, fix, format=FORMAT, created=now())
            write_event(desk.workspace, StoredEvent.of(finding.id, closing), [sealed])
            return None
    return reasons[0] if reasons else "it has no approved diagnosis"


def _uncovered(desk: WorkingEventLog, receipt: Receipt) -> str | None:
    """A finding that was opened under an uncommitted edit does not make that edit approved."""
    for key in _committed_inputs(desk, receipt):
        spent = desk.spent(desk.head) if desk.head else set()
        approved = {link.change.new for link in approved_links(desk, key) if link.revision.id not in spent}
        if receipt.inputs.get(key) not in approved:
            return f"the run used an edit of {key} that no approved revision covers"
    return None


def discard(workspace: Workspace, name: str) -> None:
    """The folder moves to .parity/discarded/ in one step, so nothing is lost and nothing is half gone."""
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        folder = f"findings/{desk.finding(name).id}"
        repository = workspace.repository
        if desk.head and repository and repository.ever_committed("HEAD", [repository.prefix + folder]):
            raise BadInput(f"{name} is committed, so it stays until it is closed: `parity diagnose {name} --help`.")
        if any(name in filed.event.findings for filed in desk.revisions):
            raise BadInput(f"a revision names {name}, so it stays until it is closed.")
        (kept := workspace.state / "discarded").mkdir(exist_ok=True)
        (workspace.root / folder).rename(kept / f"{name}-{os.urandom(3).hex()}")
        if repository:
            unstage = ("rm", "-r", "--cached", "--force", "--quiet", "--ignore-unmatch")
            repository.git(*unstage, "--", repository.prefix + folder)
