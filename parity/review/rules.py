"""When an approved revision is still not enough."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from parity.review.chains import Route
from parity.review.closings import sound_closings
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import StoredEvent
from parity.review.permits import outlasts_superseding, refusal
from parity.review.state import resolving_revision
from parity.schema.review import Change, Failure, Revision
from parity.workspace.items import bears_on


class Objection(NamedTuple):
    revision: StoredEvent[Revision]
    change: Change
    rule: str
    reason: str
    advice: str


def route_objection(book: EventLog, route: Route, live: Collection[Finding], *, refresh: bool) -> Objection | None:
    """The first rule that a route breaks. `live` are the findings that were not closed before.

    `refresh` comes from comparing the goldens at its two ends, so the author's word is not taken for that.
    """
    for place, (revision, change) in enumerate(route):
        ahead = [link.change for link in route[place:]]
        step = replace(change, refresh=change.refresh or refresh)
        affected = affected_findings(book, revision.event, ahead, live)
        if found := _objection(book, revision, step, affected, live):
            return found
    return None


def _objection(
    book: EventLog, revision: StoredEvent[Revision], change: Change, affected: list[Finding], live: Collection[Finding]
) -> Objection | None:
    if not change.refresh and not affected:
        return None
    usable = [finding.id for finding in live if finding.id in revision.event.findings]
    if (refused := refusal(book, replace(revision.event, findings=usable), change)) is None:
        return None
    if change.refresh:
        rule, breach = "golden-refresh", "the IDs changed while the prompts and the pinned files did not"
    else:
        rule, breach = "open-finding", f"it bears on the open finding {', '.join(each.id for each in affected)}"
    advice = refused.advice
    if affected and all(resolving_revision(book, finding) for finding in affected):
        advice = "Undo it: superseding a product fault does not loosen its gate."
    return Objection(revision, change, rule, f"{breach}, and {refused.reason}", advice)


def affected_findings(
    book: EventLog, revision: Revision, ahead: list[Change], live: Iterable[Finding]
) -> list[Finding]:
    """The findings in the way of a change. `ahead` is that change, and then the later ones of the same value."""
    affected = []
    for finding in live:
        if not bears_on(ahead[0].key, finding.row, finding.target):
            continue
        closed_before = any(closing.id in revision.follows for closing in sound_closings(book, finding))
        failed_after = all(any(_failed_with(failure, change) for change in ahead) for failure in finding.openings)
        if not (closed_before or failed_after or _is_resolved(book, finding, ahead[0])):
            affected.append(finding)
    return affected


def _is_resolved(book: EventLog, finding: Finding, change: Change) -> bool:
    revision = resolving_revision(book, finding)
    return revision is not None and not outlasts_superseding(book, finding, revision.event, change)


def _failed_with(failure: Failure, change: Change) -> bool:
    """Whether the change had been made by the time of the run. A run says nothing of other platforms' anchors."""
    if change.key.startswith("anchor:") and not change.key.endswith(f"/{failure.platform}"):
        return False
    return failure.inputs.get(change.key) == change.new
