"""Revisions that wait for a review, and what their reviewer should be warned of."""

from functools import cache

from parity.errors import BadInput
from parity.review.log.chains import ApprovedChange
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.objections import Objection, affected_findings, route_objection
from parity.review.policy.state import state_of
from parity.review.policy.uncovered import unclosed_findings
from parity.schema.review import Revision, StoredEvent


def awaiting_review(log: WorkingEventLog) -> list[StoredEvent[Revision]]:
    """Return the validly signed revisions that nobody has reviewed and that still apply."""
    undecided = (each for each in log.revisions if not each.event.recovery and not log.reviews(each))
    return [each for each in undecided if not log.trust.why_untrusted(each) and still_applies(log, each.event)]


def still_applies(log: WorkingEventLog, revision: Revision) -> bool:
    """Return whether approving a revision would do anything: its edits are here, or its golden can be installed."""
    for change in revision.changes:
        try:
            now = log.digest(change.key)
        except BadInput:  # an unreadable row is reported as such, and hides no revision
            return True
        if change.key in revision.staged and now in (change.old, None):
            return True
        later = (each for other in log.revisions for each in other.event.changes if each.key == change.key)
        if now == change.new or any((each.old, each.new) == (change.new, now) for each in later):
            return True
    return False


def objections_to(log: WorkingEventLog, revision: StoredEvent[Revision]) -> list[Objection]:
    """Return the reasons for which the guard would block a revision even once it and its own diagnosis are approved."""
    found, log = [], log.assuming_approved(revision.event.diagnosis)
    unclosed = cache(lambda row: unclosed_findings(log, row, set(revision.event.findings)))
    for change in revision.event.changes:
        findings = unclosed(change.key.row)
        found.append(route_objection(log, [ApprovedChange(revision, change)], findings, refresh=False))
    return [each for each in found if each]


def unnamed_findings(log: WorkingEventLog, revision: Revision) -> list[str]:
    """Return the open findings that a revision bears on without naming them."""
    names = set()
    for change in revision.changes:
        others = [each for each in log.findings_of(change.key.row) if each.id not in revision.findings]
        affected = affected_findings(log, revision, [change], others)
        names |= {finding.id for finding in affected if state_of(log, finding).is_open}
    return sorted(names)
