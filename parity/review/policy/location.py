"""The policy `free_engine_location`: where an engine lives may change without a review, while no finding is open.

Such a change cannot end a finding, since a closing run must have the settings that failed or approved ones. It cannot
keep a pass either, since a receipt holds the digest of the whole target.
"""

from collections.abc import Collection
from typing import Any

from parity.review.log.chains import approved_changes
from parity.review.log.event_log import EventLog, Finding
from parity.review.policy.coverage import coverage
from parity.review.policy.rules import LOCATION_FIELDS
from parity.schema.review import Change

_WAYS_TO_RUN = frozenset({"url", "command", "serve"})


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
