"""Following one protected value through approved revisions."""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from parity.review.log.event_log import EventLog
from parity.review.log.events import StoredEvent
from parity.schema.review import Change, Revision


class ApprovedChange(NamedTuple):
    revision: StoredEvent[Revision]
    change: Change


Route = list[ApprovedChange]


def approved_links(book: EventLog, key: str) -> list[ApprovedChange]:
    """Every approved change of one value."""
    return [
        ApprovedChange(revision, change)
        for revision in book.approved_revisions([key])
        for change in revision.event.changes
        if change.key == key
    ]


def routes(book: EventLog, key: str, old: str | None, new: str | None, spent: Collection[str]) -> list[Route]:
    """The ways from `old` to `new` that no later revision has moved on from. An approval works once."""
    links = [link for link in approved_links(book, key) if link.revision.id not in spent]
    overtaken = {name for link in links for name in link.revision.event.follows}
    reached = {link.revision.id: [link] for link in links if link.change.old == old}
    for _ in links:  # no route is longer than all the links together
        for link in links:
            before = next((route for route in reached.values() if route[-1].change.new == link.change.old), None)
            if before and link.revision.id not in reached:
                reached[link.revision.id] = [*before, link]
    return [route for name, route in reached.items() if name not in overtaken and route[-1].change.new == new]


def reachable(starts: Iterable[str | None], links: Collection[ApprovedChange]) -> set[str | None]:
    """The values that any number of these changes lead to."""
    values = set(starts)
    for _ in links:
        values |= {link.change.new for link in links if link.change.old in values}
    return values
