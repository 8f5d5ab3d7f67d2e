"""The reasons for which an approved revision still does not cover a change: open findings and refreshed goldens."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from parity.review.log.chains import Route
from parity.review.log.event_log import EventLog, Finding
from parity.review.policy.closings import valid_closings
from parity.review.policy.permissions import stays_forbidden, why_not_allowed
from parity.review.policy.rules import Rule
from parity.review.policy.state import resolving_revision
from parity.schema.review import Change, Failure, Revision, StoredEvent


class Objection(NamedTuple):
    revision: StoredEvent[Revision]
    change: Change
    rule: Rule
    reason: str
    advice: str


def route_objection(log: EventLog, route: Route, findings: Collection[Finding], *, refresh: bool) -> Objection | None:
    """Return the first rule that a chain of revisions breaks. `findings` are those not closed before it.

    `refresh` comes from comparing the goldens at the chain's two ends, so that it does not depend on the author's word.
    """
    for place, (revision, change) in enumerate(route):
        ahead = [link.change for link in route[place:]]
        step = replace(change, refresh=change.refresh or refresh)
        affected = affected_findings(log, revision.event, ahead, findings)
        if found := _objection(log, revision, step, affected, findings):
            return found
    return None


def _objection(
    log: EventLog,
    revision: StoredEvent[Revision],
    change: Change,
    affected: list[Finding],
    findings: Collection[Finding],
) -> Objection | None:
    if not change.refresh and not affected:
        return None
    usable = [finding.id for finding in findings if finding.id in revision.event.findings]
    if (refused := why_not_allowed(log, replace(revision.event, findings=usable), change)) is None:
        return None
    if change.refresh:
        rule, breach = Rule.GOLDEN_REFRESH, "the IDs changed while the prompts and the pinned files did not"
    else:
        rule, breach = Rule.OPEN_FINDING, f"it bears on the open finding {', '.join(each.id for each in affected)}"
    advice = refused.advice
    if affected and all(resolving_revision(log, finding) for finding in affected):
        advice = "Undo it: superseding a product fault does not loosen its gate."
    return Objection(revision, change, rule, f"{breach}, and {refused.reason}", advice)


def affected_findings(
    log: EventLog, revision: Revision, ahead: list[Change], findings: Iterable[Finding]
) -> list[Finding]:
    """Return the findings that a change bears on. `ahead` is that change, then later ones of the same value."""
    affected = []
    for finding in findings:
        if not ahead[0].key.bears_on(finding.row, finding.target):
            continue
        closed_before = any(closing.id in revision.follows for closing in valid_closings(log, finding))
        failed_after = all(any(_failed_with(failure, change) for change in ahead) for failure in finding.openings)
        if not (closed_before or failed_after or _is_resolved(log, finding, ahead[0])):
            affected.append(finding)
    return affected


def _is_resolved(log: EventLog, finding: Finding, change: Change) -> bool:
    revision = resolving_revision(log, finding)
    return revision is not None and not stays_forbidden(log, finding, revision.event, change)


def _failed_with(failure: Failure, change: Change) -> bool:
    """Return whether a failing run already had the changed value. It says nothing of other platforms' anchors."""
    return change.key.applies_on(failure.platform) and failure.inputs.get(change.key) == change.new
