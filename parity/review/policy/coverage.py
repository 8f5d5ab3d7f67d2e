"""Whether a change to a protected value is covered by approved revisions.

The guard, `parity revise` and the closing of a finding all ask `coverage`, so that they cannot disagree.
"""

from collections.abc import Collection
from typing import NamedTuple

from parity.review.log.chains import routes
from parity.review.log.event_log import EventLog, Finding
from parity.review.policy.objections import Objection, route_objection
from parity.schema.keys import Key
from parity.schema.review import Change
from parity.workspace.items import Items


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
