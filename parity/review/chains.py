"""Following one protected value through approved revisions."""

from collections.abc import Collection

from parity.review.book import Book
from parity.review.events import Filed
from parity.schema.review import Change, Revision

Link = tuple[Filed[Revision], Change]


def routes(book: Book, key: str, old: str | None, spent: Collection[str]) -> list[list[Link]]:
    """The ways from `old` to a value that no later revision has moved on from. An approval works once."""
    links = [
        (filed, change)
        for filed in book.approved_revisions([key])
        for change in filed.event.changes
        if change.key == key and filed.id not in spent
    ]
    overtaken = {name for filed, _ in links for name in filed.event.follows}
    reached = {filed.id: [(filed, change)] for filed, change in links if change.old == old}
    for _ in links:
        for filed, change in links:
            before = next((route for route in reached.values() if route[-1][1].new == change.old), None)
            if before and filed.id not in reached:
                reached[filed.id] = [*before, (filed, change)]
    return [route for name, route in reached.items() if name not in overtaken]


def chain(book: Book, key: str, old: str | None, new: str | None, spent: Collection[str]) -> list[Link] | None:
    return next((route for route in routes(book, key, old, spent) if route[-1][1].new == new), None)
