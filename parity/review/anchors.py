"""Anchors that a revision takes away, in whole or in part."""

from parity.review.log.event_log import EventLog
from parity.schema.review import Revision
from parity.workspace.items import split_key


def anchors_dropped_by(book: EventLog, revision: Revision) -> list[tuple[str, str, str]]:
    """Return the row, target and platform of each anchor that a revision removes, or leaves behind in a rename."""
    removed = [each.key for each in revision.changes if each.new is None]
    added = [split_key(each.key) for each in revision.changes if each.old is None and each.key.startswith("target:")]
    anchors = [key for key in removed if key.startswith("anchor:")]
    dropped = [(*split_key(key)[1:], key.rpartition("/")[2]) for key in anchors]
    for kind, row, target in map(split_key, removed):
        if kind == "target" and added:
            own = [key for key in (*book.items(row), *anchors) if key.startswith(f"anchor:{row}/{target}/")]
            dropped += [(new_row, name, key.rpartition("/")[2]) for _, new_row, name in added for key in own]
    return list(dict.fromkeys(dropped))


def lost_anchors(book: EventLog, row: str) -> dict[str, list[str]]:
    """Return, for each of a row's targets, the platforms on which it had an anchor and has none now."""
    lost: dict[str, set[str]] = {}
    for filed in book.revisions:
        changes = filed.event.changes
        if not any(each.new is None for each in changes) or all(split_key(each.key)[1] != row for each in changes):
            continue
        items = book.items(row)
        for its_row, target, platform in anchors_dropped_by(book, filed.event):
            is_lost = f"target:{row}/{target}" in items and f"anchor:{row}/{target}/{platform}" not in items
            if its_row == row and is_lost and book.approvals(filed):
                lost.setdefault(target, set()).add(platform)
    return {target: sorted(platforms) for target, platforms in lost.items()}
