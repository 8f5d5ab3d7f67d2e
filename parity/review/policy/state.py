"""A finding's state, and the conditions under which a pass closes it. It follows from the events, and is not stored."""

from dataclasses import dataclass
from typing import Literal

from parity.review.log.event_log import EventLog, Finding, approved_changes, reachable
from parity.review.policy.fixes import is_fix_present
from parity.review.policy.flakiness import failed_runs
from parity.review.policy.permissions import Approval, is_disproved, valid_approvals, why_not_allowed
from parity.review.trust import same_person
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.review import Closing, Diagnosis, Event, Failure, Review, Revision, Signed, StoredEvent
from parity.store.workspace.items import digest_at

Stage = Literal["open", "rejected", "diagnosed", "reviewed", "fixed", "superseded", "retired"]


@dataclass(frozen=True)
class FindingState:
    finding: Finding
    stage: Stage
    diagnosis: StoredEvent[Diagnosis] | None = None
    self_reviewed: bool = False

    @property
    def is_open(self) -> bool:
        return self.stage not in ("fixed", "superseded", "retired")


def state_of(log: EventLog, finding: Finding) -> FindingState:
    """Return the stage that a finding has reached."""
    for closing in valid_closings(log, finding):
        if approval := approval_of(log, finding, closing):
            return FindingState(finding, "fixed", approval.diagnosis, _self_reviewed(log, approval.diagnosis))
    if revision := resolving_revision(log, finding):
        return FindingState(finding, revision.event.resolves[finding.id], None, _self_reviewed(log, revision))
    if approvals := valid_approvals(log, finding):
        diagnosis = approvals[-1].diagnosis
        return FindingState(finding, "reviewed", diagnosis, _self_reviewed(log, diagnosis))
    diagnoses = [each for each in log.diagnoses(finding) if not is_disproved(log, finding, each)]
    if waiting := [each for each in diagnoses if not log.rejections(each)]:
        return FindingState(finding, "diagnosed", waiting[-1])
    return FindingState(finding, "rejected", diagnoses[-1]) if diagnoses else FindingState(finding, "open")


def open_findings(log: EventLog, row: str, target: str | None = None) -> list[FindingState]:
    states = (state_of(log, finding) for finding in log.findings_of(row) if target in (None, finding.target))
    return [state for state in states if state.is_open]


def resolving_revision(log: EventLog, finding: Finding) -> StoredEvent[Revision] | None:
    """Return the approved revision that supersedes or retires a finding, if there is one."""
    claiming = (revision for revision in log.revisions if finding.id in revision.event.resolves)
    return next((revision for revision in claiming if _resolves(log, revision, finding)), None)


def _resolves(log: EventLog, revision: StoredEvent[Revision], finding: Finding) -> bool:
    """Return whether a revision ends a finding now. Restoring the old target or pin opens the finding again."""
    changes = [each for each in revision.event.changes if each.key.bears_on(finding.row, finding.target)]
    if not log.approvals(revision) or any(why_not_allowed(log, revision.event, each) for each in changes):
        return False
    now = log.items(finding.row)
    if revision.event.resolves[finding.id] == "retired":
        return bool(changes) and finding.target_key not in now
    return any(digest_at(now, each.key) != each.old for each in changes)


def _self_reviewed(log: EventLog, subject: StoredEvent[Signed]) -> bool:
    return all(same_person(approval, subject) for approval in log.approvals(subject))


def why_closing_is_invalid(log: EventLog, closing: StoredEvent[Closing], *, is_new: bool = False) -> str | None:
    """Return why a closing does not count, or None if it does. `is_new` means that it has not landed yet."""
    if (finding := log.findings.get(closing.folder)) is None:
        return "there is no such finding"
    if (approval := approval_of(log, finding, closing)) is None:
        return "it names no standing approval of a diagnosis"
    if (stored := log.receipt(finding.id, closing.event.receipt)) is None:
        return "its receipt is missing or damaged"
    return why_not_fixed(log, finding, approval, stored.receipt, is_new=is_new)


def approval_of(log: EventLog, finding: Finding, closing: StoredEvent[Closing]) -> Approval | None:
    """Return the approval that a closing names, if that is still valid."""
    return next((each for each in valid_approvals(log, finding) if each.review.id == closing.event.approval), None)


def valid_closings(log: EventLog, finding: Finding) -> list[StoredEvent[Closing]]:
    """Return the closings of a finding that count, and whose fix is present."""
    closings = log.of(finding.id, Closing)
    return [
        closing for closing in closings if not why_closing_is_invalid(log, closing) and is_fix_present(log, closing)
    ]


def was_invalidated_later(log: EventLog, closing: StoredEvent[Closing]) -> bool:
    """Return whether a closing would count but for a later rejection, diagnosis or failure.

    That happens when branches merge. The finding stays open, but the guard lets the closing land, since a committed
    record may not be deleted.
    """
    approval = log.events.get(closing.event.approval)
    if approval is None or not isinstance(approval.event, Review):
        return False
    diagnosis = approval.event.subject

    def came_later(stored: StoredEvent[Event]) -> bool:
        event = stored.event
        if isinstance(event, Review):
            return event.decision == "reject"
        if isinstance(event, Diagnosis):
            return diagnosis in event.follows
        return isinstance(event, Failure) and event.joins and closing.event.approval in event.follows

    return why_closing_is_invalid(log.without(came_later), closing, is_new=True) is None


def why_not_fixed(log: EventLog, finding: Finding, approval: Approval, receipt: Receipt, *, is_new: bool) -> str | None:
    """Return why a run does not close a finding under this approval, or None if it does."""
    cause, platform = approval.diagnosis.event.cause, receipt.identity.platform
    if (receipt.row, receipt.target, receipt.verdict) != (finding.row, finding.target, "pass"):
        return "the receipt is no pass of the finding's target"
    if receipt.scope != "whole":
        return "only some of the cases ran"
    if approval.review.id not in receipt.approvals:
        return "the run came before the approval"
    anchored_on = sorted({failure.platform for failure in finding.openings if failure.anchored})
    if anchored_on and cause != "environment" and platform not in anchored_on:
        return f"it failed against the anchor for {anchored_on[0]}, and must pass there"
    if edited := unapproved_inputs(log, finding, receipt.inputs, platform, is_new=is_new):
        return f"the run used an edit of {edited[0]} that no approved revision of this finding allows"
    is_product_known = cause == "product" and not receipt.identity.unidentified
    if is_product_known and any(_is_same_build(run, receipt) for run in failed_runs(log, finding)):
        return "the cause is product, but the executable, source tree, dump and runtime are those that failed"
    return None


def _is_same_build(failed: Receipt, passed: Receipt) -> bool:
    return failed.build == passed.build and failed.identity.code == passed.identity.code


def unapproved_inputs(
    log: EventLog, finding: Finding, inputs: dict[str, str], platform: str, *, is_new: bool = True
) -> list[Key]:
    """Return the keys whose values changed since the failure without a revision that the finding allows."""
    here = [failure for failure in finding.openings if failure.platform == platform]
    found = []
    for key in map(Key, sorted({*inputs, *(key for failure in finding.openings for key in failure.inputs)})):
        is_anchor = key.kind == "anchor"
        if is_anchor and not (here and key.platform == platform):
            continue
        if key.kind == "quantized" and not any(key in failure.inputs for failure in finding.openings):
            continue  # files that were no faithful copy of the pin got no golden, and the mended ones get the first
        if not _may_pass_with(log, here if is_anchor else finding.openings, key, inputs.get(key), is_new):
            found.append(key)
    return found


def _may_pass_with(log: EventLog, failures: list[Failure], key: Key, value: str | None, is_new: bool) -> bool:
    """Return whether a closing run may use this digest: the failure's own, or one that allowed revisions lead to."""
    failed_with = {failure.inputs.get(key) for failure in failures}
    failed_with |= {failure.committed[key] for failure in failures if key in failure.committed}
    if value in failed_with:
        return True
    links = approved_changes(log, key)
    earlier = {name for failure in failures for name in failure.follows}
    later = [link for link in links if link.revision.id not in earlier]
    allowed = [link for link in later if not why_not_allowed(log, link.revision.event, link.change)]
    if value in reachable(failed_with, allowed):
        return True
    # A revision that landed before the finding did could not name it, and the trunk's value shows that it landed.
    # The trunk moves on, so that is asked only when a closing is written and when the guard first sees it.
    landed = reachable(failed_with, links)
    if is_new:
        landed &= log.trunk_values(key)
    return value in reachable(landed, allowed)
