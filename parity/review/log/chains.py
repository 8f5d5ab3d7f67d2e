"""Following one protected value through the approved revisions that change it."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from parity.review.log.event_log import EventLog
from parity.schema.keys import Key
from parity.schema.review import Change, Revision, StoredEvent


class ApprovedChange(NamedTuple):
    revision: StoredEvent[Revision]
    change: Change


Route = list[ApprovedChange]
"""Approved changes of one value, each of which starts from the value that the one before led to."""


def approved_changes(log: EventLog, key: Key) -> list[ApprovedChange]:
    """Return every approved change of one value."""
    return [
        ApprovedChange(revision, change)
        for revision in log.approved_revisions([key])
        for change in revision.event.changes
        if change.key == key
    ]


def routes(log: EventLog, key: Key, old: str | None, new: str | None, used: Collection[str]) -> list[Route]:
    """Return the chains of approved revisions that lead from `old` to `new`.

    An approval works once, so a chain holds none of the `used` revisions, and never ends in a revision that a later one
    follows.
    """
    links = [link for link in approved_changes(log, key) if link.revision.id not in used]
    followed = {name for link in links for name in link.revision.event.follows}
    reached = {link.revision.id: [link] for link in links if link.change.old == old}
    for _ in links:  # no route is longer than all the links together
        for link in links:
            before = next((route for route in reached.values() if route[-1].change.new == link.change.old), None)
            if before and link.revision.id not in reached:
                reached[link.revision.id] = [*before, link]
    return [route for name, route in reached.items() if name not in followed and route[-1].change.new == new]


def reachable(starts: Iterable[str | None], links: Collection[ApprovedChange]) -> set[str | None]:
    """Return the digests that any number of these changes lead to from `starts`."""
    values = set(starts)
    for _ in links:
        values |= {link.change.new for link in links if link.change.old in values}
    return values
