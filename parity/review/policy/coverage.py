"""Whether a change to a protected value is covered by approved revisions.

The guard, `parity revise` and the closing of a finding all ask `coverage`, so that they cannot disagree.
"""

from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from msgspec.structs import replace

from parity.review.log.event_log import EventLog, Finding, Route, approved_changes, routes
from parity.review.policy.permissions import stays_forbidden, why_not_allowed
from parity.review.policy.rules import LOCATION_FIELDS, Rule
from parity.review.policy.state import resolving_revision, valid_closings
from parity.store.records.keys import Key
from parity.store.records.review import Change, Failure, Revision, StoredEvent
from parity.store.workspace.items import Items

_WAYS_TO_RUN = frozenset({"url", "command", "serve"})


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


class Coverage(NamedTuple):
    is_covered: bool
    objection: Objection | None = None
    """Why approved revisions that lead to the new value are still not enough."""


def coverage(log: EventLog, change: Change, used: Collection[str], findings: Collection[Finding]) -> Coverage:
    """Return whether approved revisions lead from a change's old value to its new one, and break no rule.

    The answer depends only on the arguments. `used` are the IDs of the revisions that were already approved where the
    change starts, since an approval works once. `findings` are those of the row that were not yet closed there.
    """
    objections = [
        route_objection(log, route, findings, refresh=change.refresh)
        for route in routes(log, change.key, change.old, change.new, used)
    ]
    if None in objections:
        return Coverage(is_covered=True)
    return Coverage(is_covered=False, objection=objections[0] if objections else None)


def needs_no_review(log: EventLog, key: Key, old: Items) -> bool:
    """Return whether a value may be added to the values `old` without a revision. The policy waits for the signers."""
    kind, row = key.kind, key.row
    if kind in ("signers", "policy"):
        return "signers" not in old
    if key in old or kind == "anchor":
        return False
    if kind in ("runtimes", "target") or Key.of("row", row) not in old:
        return True
    if kind == "quantized" and Key.of("target", row, key.target) not in old:
        return True
    # Removing a golden and adding another is a refresh in two steps.
    return kind in ("oracle", "quantized") and not log.approved_revisions([key])


def moves_only_the_engine(change: Change) -> bool:
    """Return whether a change is of a row's owner, or only of the fields that say where a target's engine lives."""
    if change.before is None or change.after is None:
        return False
    return change.key.kind == "row" or (change.key.kind == "target" and _same_but_location(change.before, change.after))


def _same_but_location(before: dict[str, Any], after: dict[str, Any]) -> bool:
    """Leaving a target no way to run is no move: it would turn the target off."""
    old, new = ({name: each[name] for name in each.keys() - LOCATION_FIELDS} for each in (before, after))
    return old == new and bool(_WAYS_TO_RUN & after.keys() or not _WAYS_TO_RUN & before.keys())


def findings_that_hold(change: Change, findings: Collection[Finding]) -> list[Finding]:
    """Return those of a row's findings that keep a change under review. Any of them keeps the row's owner."""
    return [finding for finding in findings if change.key.target in ("", finding.target)]


def is_free(log: EventLog, change: Change, used: Collection[str], findings: Collection[Finding]) -> bool:
    """Return whether the policy lets a change land. The arguments are those of `coverage`.

    It also does if the change is an approved one, but for a move of the engine before or after it.
    """
    if change.before is None or change.after is None or findings_that_hold(change, findings):
        return False
    if moves_only_the_engine(change):
        return True
    return change.key.kind == "target" and any(
        approved.before is not None
        and approved.after is not None
        and _same_but_location(change.before, approved.before)
        and _same_but_location(approved.after, change.after)
        and coverage(log, approved, used, findings).is_covered
        for _, approved in approved_changes(log, change.key)
    )
