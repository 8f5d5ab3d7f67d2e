"""What a run does to its target's findings: it opens one, joins one, or closes them."""

import itertools
import os
import shutil
from contextlib import nullcontext
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from parity.errors import BadInput
from parity.review.log.event_log import Finding
from parity.review.log.events import abridged, spare_copies, write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.fixes import fix_of, unlanded_sources, why_failure_returned
from parity.review.policy.flakiness import (
    count_of,
    count_run,
    drop_count,
    failed_runs,
    is_same_engine,
    passes_to_close,
    recorded_tallies,
    tally_of_run,
    tries_per_pass,
)
from parity.review.policy.pending import committed_inputs, uncovered_inputs
from parity.review.policy.permissions import Approval, valid_approvals
from parity.review.policy.state import open_findings, state_of, why_not_fixed
from parity.review.policy.symptoms import Appearance, failure_kind, first_symptoms, is_same_failure, symptoms_of
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import FORMAT, digest, now
from parity.store.records.receipt import Receipt
from parity.store.records.review import Closing, Diagnosis, Failure, Passed, StoredEvent, Tally
from parity.store.workspace.root import Workspace

_RECENT_RUNS = 5
"""How far back the passes of a failing engine are counted. Older ones more likely show that the machine has changed."""


@dataclass(slots=True)
class FindingOutcome:
    finding: str | None = None
    failure: Literal["new", "known", "changed"] | None = None
    closed: list[str] = field(default_factory=list)
    not_closed: dict[str, str] = field(default_factory=dict)
    """Why a pass left each of these findings open."""
    mended: list[str] = field(default_factory=list)
    """The findings whose failure this pass shows to be gone, while nothing that is committed says so."""
    passes_wanted: int = 0
    """How many more runs must pass before a finding closes, each with `tries_per_pass` tries."""
    tries_per_pass: int = 1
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
        if record:
            log.restore_lost_findings()
        if stored.receipt.verdict == "fail":
            return _record_failure(log, stored, record)
        outcome = FindingOutcome()
        for state in open_findings(log, stored.receipt.row, stored.receipt.target):
            _record_pass(log, state.finding, stored, outcome, record)
        outcome.finding = next(iter([*outcome.not_closed, *outcome.closed]), None)
        return outcome


def _record_failure(log: WorkingEventLog, stored: StoredReceipt, record: bool) -> FindingOutcome:
    receipt = stored.receipt
    others = [state.finding for state in open_findings(log, receipt.row, receipt.target)]
    if known := next((finding for finding in others if is_same_failure(finding, receipt)), None):
        returned = why_failure_returned(log, known, receipt, log.head)
        tally = _join(log, known, stored, flaky=_earlier_passes(log, receipt) > 0) if record else None
        return FindingOutcome(known.id, "changed" if returned else "known", returned=returned, tally=tally)
    # A failure that differs is never known, even where it joins a finding: flakiness must excuse nothing in CI.
    if flaky := next((finding for finding in others if _joins_as_flaky(log, finding, receipt)), None):
        tally = _join(log, flaky, stored, flaky=True) if record else count_of(log, flaky).tally
        return FindingOutcome(flaky.id, "changed", tally=tally, joined=True)
    for finding in log.findings.values():
        if finding.holds(stored.id):
            return FindingOutcome(finding.id, "known")  # an old receipt, ingested again after its finding was closed
    kind: Literal["new", "changed"] = "changed" if others else "new"
    if not record:
        return FindingOutcome(None, kind)
    name, follows = _new_name(log, receipt), [each.id for each in log.approved_revisions(receipt.inputs)]
    run, passes = tally_of_run(receipt), _earlier_passes(log, receipt)
    tally = Tally(run.failures, run.tries + passes, flaky=True) if run.flaky or passes else None
    kept = abridged(stored) if _resembles_a_whole_receipt(log, receipt) else stored
    _write_failure(log, name, stored, kept, follows, tally, joins=False)
    return FindingOutcome(name, kind)


def _earlier_passes(log: WorkingEventLog, failed: Receipt) -> int:
    """Return how many of the target's last runs passed with the very engine that has now failed."""
    recent = Ledger(log.workspace).last_runs(failed.row, failed.target, _RECENT_RUNS)
    passes = (receipts.find(log.workspace, run.id) for run in recent if run.verdict == "pass" and not run.partial)
    return sum(is_same_engine(each.receipt, failed) for each in passes)


def _joins_as_flaky(log: WorkingEventLog, finding: Finding, receipt: Receipt) -> bool:
    """Return whether a failure belongs to a finding although its tokens or positions differ.

    It must be of the same kind. A diagnosis that was approved for a steady failure covers no other one.
    """
    if failure_kind(symptoms_of(receipt)) != failure_kind(first_symptoms(finding)):
        return False
    if finding.left_only_its_anchor and any(each.code != "divergence" for each in receipt.judgement.problems):
        return False  # rounding must not come to stand for a broken limit
    if count_of(log, finding).tally.flaky:
        return True
    same_cases = [run for run in failed_runs(log, finding) if {*run.judgement.cases} == {*receipt.judgement.cases}]
    return not valid_approvals(log, finding) and any(is_same_engine(run, receipt) for run in same_cases)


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
    """Count a failure, and add it to its finding if it comes and goes, or the build or the platform is new."""
    receipt, tally = stored.receipt, count_run(log, finding, stored, flaky=flaky).tally
    is_new_build = receipt.build not in {failure.build for failure in finding.failures}
    is_new_platform = receipt.identity.platform not in {failure.platform for failure in finding.failures}
    has_passed = tally.tries > tally.failures
    is_news = tally.flaky or (has_passed and not any(failure.tally for failure in finding.failures))
    if is_new_build or is_new_platform or (is_news and not finding.holds(stored.id)):
        # Only a new build can disprove a diagnosis. A run on another machine may come from before an approval that
        # is here by now, so the receipt says which approvals it follows.
        follows = receipt.approvals if is_new_build else []
        _write_failure(log, finding.id, stored, abridged(stored), follows, tally if is_news else None, joins=True)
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
        joins=joins,
        unlanded=unlanded_sources(log, receipt, log.fork),
        tally=tally,
        whole_receipt=kept.receipt.abridges,
        format=FORMAT,
        created=receipt.created,
        follows=follows,
    )
    event = StoredEvent.of(name, failure)
    if not joins:
        write_event(spare_copies(log.workspace), event, [kept])
    write_event(log.workspace, event, [kept])


def _record_pass(
    log: WorkingEventLog, finding: Finding, stored: StoredReceipt, outcome: FindingOutcome, record: bool
) -> None:
    """Close a finding with a run that did not fail, or note in the outcome why it stays open."""
    receipt, name, reasons = stored.receipt, finding.id, []
    for approval in valid_approvals(log, finding):
        reason = why_not_fixed(log, finding, approval, receipt, is_new=True) or _why_inputs_are_uncovered(log, receipt)
        if reason is None:
            _count_toward_closing(log, finding, approval, stored, outcome, record)
            return
        reasons.append(reason)
    outcome.not_closed[name] = reasons[0] if reasons else "it has no approved diagnosis"
    if not _shows_failure_gone(log, finding, receipt):
        return
    flaky = any(is_same_engine(run, receipt) for run in failed_runs(log, finding))
    tally = (count_run(log, finding, stored, flaky=flaky) if record else count_of(log, finding)).tally
    passes = [each for each in log.of(name, Passed) if each.event.follows == receipt.approvals]
    if not (flaky or tally.flaky or any(log.head and log.head.has(each.path) for each in passes)):
        outcome.mended.append(name)
    # Other clones learn of the first pass, and of a flaky target's rate each time that its tries have doubled.
    recorded_tries = max((each.tries for each in recorded_tallies(log, finding) if each.flaky), default=0)
    is_news = tally.tries >= 2 * recorded_tries if tally.flaky else not passes
    if record and is_news:
        kept = abridged(stored)
        passed = Passed(name, kept.id, tally, format=FORMAT, created=now(), follows=receipt.approvals)
        write_event(log.workspace, StoredEvent.of(name, passed), [kept])


def _shows_failure_gone(log: WorkingEventLog, finding: Finding, receipt: Receipt) -> bool:
    """Return whether a run passed the test that a finding failed. An ingested one may be older than the failure."""
    first = finding.first
    is_later = datetime.fromisoformat(receipt.created) > datetime.fromisoformat(first.created)
    has_its_anchor = not first.anchored or receipt.identity.platform == first.platform
    is_whole_pass = receipt.verdict == "pass" and receipt.scope == "whole"
    return is_whole_pass and is_later and has_its_anchor and not uncovered_inputs(log, receipt)


def _count_toward_closing(
    log: WorkingEventLog,
    finding: Finding,
    approval: Approval,
    stored: StoredReceipt,
    outcome: FindingOutcome,
    record: bool,
) -> None:
    """Close a finding if this pass completes the passes that it needs."""
    receipt, name, count = stored.receipt, finding.id, count_of(log, finding)
    needed, tries = passes_to_close(log, finding, count.tally, receipt), tries_per_pass(log, finding)
    if record and receipt.tries >= tries:
        count = count_run(log, finding, stored, in_streak=True)
    if count.streak >= needed or not count.tally.flaky:
        outcome.mended.append(name)
    if not record:
        outcome.not_closed[name] = "the run was not recorded"
    elif count.streak < needed:
        outcome.not_closed[name] = f"it closes after {needed} passes in a row, and has {count.streak}"
        outcome.passes_wanted = max(outcome.passes_wanted, needed - count.streak)
        outcome.tries_per_pass = max(outcome.tries_per_pass, tries)
    else:
        fix = fix_of(log, finding, receipt, is_product_fault=approval.diagnosis.event.cause == "product")
        kept = abridged(stored)
        closing = Closing(name, approval.review.id, kept.id, fix, format=FORMAT, created=now())
        write_event(log.workspace, StoredEvent.of(name, closing), [kept])
        drop_count(log, finding)
        outcome.closed.append(name)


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
        log.restore_lost_findings()
        kept = workspace.state / "discarded"
        kept.mkdir(exist_ok=True)
        # A shared diagnosis goes first, so that an interruption never leaves it naming a finding that is gone.
        for name in sorted(set(names), key=lambda name: not log.of(name, Diagnosis)):
            shutil.rmtree(spare_copies(workspace).root / "findings" / name, ignore_errors=True)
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
