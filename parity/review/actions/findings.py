"""What a run does to its target's findings: it opens one, joins one, or closes them."""

import itertools
import os
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Literal

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt
from parity.review.log.abridge import abridged
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event
from parity.review.log.tallies import count_run, tally_of
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.closings import why_not_fixed
from parity.review.policy.fixes import fix_of, unlanded_sources, why_failure_returned
from parity.review.policy.flakiness import is_unstable, joins_as_flaky, repeats_a_failing_run
from parity.review.policy.likeness import Appearance, failure_kind
from parity.review.policy.permissions import valid_approvals
from parity.review.policy.state import open_findings, state_of
from parity.review.policy.symptoms import is_same_failure, symptoms_of, worst_drift
from parity.review.policy.uncovered import committed_inputs, uncovered_inputs
from parity.schema.codec import FORMAT, digest, now
from parity.schema.receipt import Receipt
from parity.schema.review import Closing, Diagnosis, Failure, StoredEvent, Tally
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
    tally: Tally | None = None
    """The finding's failures and tries, where this failure joined it."""
    joined: bool = False
    """The failure differs from its finding's, and joined it because the target is flaky."""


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
        tally = _join(log, known, stored, flaky=is_unstable(receipt)) if record else None
        return FindingOutcome(known.id, "changed" if returned else "known", returned=returned, tally=tally)
    # A failure that differs is never known, even where it joins a finding: flakiness must excuse nothing in CI.
    if flaky := next((finding for finding in others if joins_as_flaky(log, finding, receipt)), None):
        tally = _join(log, flaky, stored, flaky=True) if record else tally_of(log.workspace, flaky)
        return FindingOutcome(flaky.id, "changed", tally=tally, joined=True)
    for finding in log.findings.values():
        if finding.holds(stored.id):
            return FindingOutcome(finding.id, "known")  # an old receipt, ingested again after its finding was closed
    kind: Literal["new", "changed"] = "changed" if others else "new"
    if not record:
        return FindingOutcome(None, kind)
    name, follows = _new_name(log, receipt), [each.id for each in log.approved_revisions(receipt.inputs)]
    tally = Tally(receipt.failed_tries, receipt.tries, flaky=True) if is_unstable(receipt) else None
    kept = abridged(stored) if _resembles_a_whole_receipt(log, receipt) else stored
    _write_failure(log, name, stored, kept, follows, tally, joins=False)
    return FindingOutcome(name, kind)


def _resembles_a_whole_receipt(log: WorkingEventLog, receipt: Receipt) -> bool:
    """Return whether an open finding already keeps all the outputs of a failure like this, for `explain` to read."""
    appearance = Appearance.of(receipt, symptoms_of(receipt))
    for finding in log.findings.values():
        if finding.first.whole_receipt or failure_kind(finding.first.symptoms) != appearance.kind:
            continue
        if (other := Appearance.of_finding(finding)) and appearance.resembles(other) and state_of(log, finding).is_open:
            return True
    return False


def _join(log: WorkingEventLog, finding: Finding, stored: StoredReceipt, *, flaky: bool) -> Tally:
    """Count a failure, and add it to its finding if the target is flaky or the build or the platform is new."""
    receipt, tally = stored.receipt, count_run(log.workspace, finding, stored, flaky=flaky)
    is_new_build = receipt.build not in {failure.build for failure in finding.failures}
    is_new_platform = receipt.identity.platform not in {failure.platform for failure in finding.failures}
    if is_new_build or is_new_platform or (tally.flaky and not finding.holds(stored.id)):
        # Only a new build can disprove a diagnosis. A run on another machine may come from before an approval that
        # is here by now, so the receipt says which approvals it follows.
        follows = receipt.approvals if is_new_build else []
        _write_failure(log, finding.id, stored, abridged(stored), follows, tally if tally.flaky else None, joins=True)
    return tally


def _new_name(log: WorkingEventLog, receipt: Receipt) -> str:
    """Return an unused ID that follows from the symptoms, so that two branches give one failure the same ID."""
    row, target, symptoms = receipt.row, receipt.target, symptoms_of(receipt)
    names = (f"{row}-{target}-{digest([row, target, symptoms, number])[:6]}" for number in itertools.count())
    return next(name for name in names if name not in log.findings)


def _write_failure(
    log: WorkingEventLog,
    name: str,
    stored: StoredReceipt,
    kept: StoredReceipt,
    follows: list[str],
    tally: Tally | None,
    *,
    joins: bool,
) -> None:
    """Write the failure of the run `stored`. `kept` is the receipt to commit: that one, or its abridged copy."""
    receipt = stored.receipt
    failure = Failure(
        name,
        receipt.row,
        receipt.target,
        kept.id,
        symptoms_of(receipt),
        receipt.identity.platform,
        receipt.build,
        receipt.inputs,
        committed=committed_inputs(log, receipt),
        anchored=receipt.judgement.against == "anchor",
        drift=worst_drift(receipt),
        joins=joins,
        unlanded=unlanded_sources(log, receipt, log.fork),
        tally=tally,
        whole_receipt=kept.receipt.abridges,
        format=FORMAT,
        created=receipt.created,
        follows=follows,
    )
    write_event(log.workspace, StoredEvent.of(name, failure), [kept])


def _record_pass(log: WorkingEventLog, stored: StoredReceipt, record: bool) -> FindingOutcome:
    receipt, closed, not_closed = stored.receipt, [], {}
    for state in open_findings(log, receipt.row, receipt.target):
        if reason := _close(log, state.finding, stored, record):
            not_closed[state.finding.id] = reason
            if record and receipt.verdict == "pass" and receipt.scope == "whole":
                count_run(
                    log.workspace, state.finding, stored, flaky=repeats_a_failing_run(log, state.finding, receipt)
                )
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
            kept = abridged(stored)
            closing = Closing(finding.id, approval.review.id, kept.id, fix, format=FORMAT, created=now())
            write_event(log.workspace, StoredEvent.of(finding.id, closing), [kept])
            return None
    return reasons[0] if reasons else "it has no approved diagnosis"


def _why_inputs_are_uncovered(log: WorkingEventLog, receipt: Receipt) -> str | None:
    """Name an uncommitted edit that the run used without approval, even if the failure was recorded with it too."""
    keys = uncovered_inputs(log, receipt)
    return f"the run used an edit of {keys[0]} that no approved revision covers" if keys else None


def discard(workspace: Workspace, *names: str) -> None:
    """Drop uncommitted findings: all of them, or none. Their folders move to .parity/discarded/, so nothing is lost."""
    with workspace.locked():
        log, repository = WorkingEventLog(workspace), workspace.repository
        for name in names:
            _check_discardable(log, log.finding(name), set(names))
        (kept := workspace.state / "discarded").mkdir(exist_ok=True)
        # A shared diagnosis goes first, so that an interruption never leaves it naming a finding that is gone.
        for name in sorted(set(names), key=lambda name: not log.of(name, Diagnosis)):
            (workspace.root / "findings" / name).rename(kept / f"{name}-{os.urandom(3).hex()}")
        if repository:
            unstage = ("rm", "-r", "--cached", "--force", "--quiet", "--ignore-unmatch")
            repository.git(*unstage, "--", *(f"{repository.prefix}findings/{name}" for name in names))


def _check_discardable(log: WorkingEventLog, finding: Finding, together: set[str]) -> None:
    name, repository = finding.id, log.workspace.repository
    if log.head and repository and repository.ever_committed("HEAD", [f"{repository.prefix}findings/{name}"]):
        raise BadInput(f"{name} is committed, so it stays until it is closed: `parity diagnose {name} --help`.")
    if any(name in stored.event.findings for stored in log.revisions):
        raise BadInput(f"a revision names {name}, so it stays until it is closed.")
    sharing = {other for each in log.all_diagnoses(name) for other in each.event.findings if other in log.findings}
    if not sharing <= together:
        everything = " ".join(sorted(sharing | together))
        raise BadInput(f"{name} shares a diagnosis, so it can only go with the others: `parity discard {everything}`.")
