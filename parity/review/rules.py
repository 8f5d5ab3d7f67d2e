"""When an approved revision is still not enough."""

from collections.abc import Collection, Iterable

from msgspec.structs import replace

from parity.review.book import Book, Finding
from parity.review.permits import refusal
from parity.schema.review import Change, Closing, Revision
from parity.workspace.items import bears_on


def objection(book: Book, revision: Revision, change: Change, live: Collection[Finding]) -> tuple[str, str] | None:
    """A rule's name and why the change breaks it. `live` are the findings that were not closed before."""
    affected = [each.id for each in affected_findings(book, revision, change, live)]
    if not change.refresh and not affected:
        return None
    usable = {each.id for each in live}
    if not (
        reason := refusal(
            book, replace(revision, findings=[each for each in revision.findings if each in usable]), change
        )
    ):
        return None
    if change.refresh:
        return "golden-refresh", f"the IDs changed while the prompts and the pinned files did not, and {reason}"
    return "open-finding", f"it bears on the open finding {', '.join(affected)}, and {reason}"


def affected_findings(book: Book, revision: Revision, change: Change, live: Iterable[Finding]) -> list[Finding]:
    """A finding that was closed before the change, or that failed with the change already made, is not in its way."""
    return [
        finding
        for finding in live
        if bears_on(change.key, finding.row, finding.target)
        and not any(closing.id in revision.follows for closing in book.of(finding.id, Closing))
        and not (change.new and all(failure.inputs.get(change.key) == change.new for failure in finding.openings))
    ]
