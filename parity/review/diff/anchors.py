"""The anchors that revisions remove, for warnings and for the status."""

from parity.review.log.event_log import EventLog
from parity.schema.keys import Key
from parity.schema.review import Revision


def anchors_dropped_by(log: EventLog, revision: Revision) -> list[tuple[str, str, str]]:
    """Return the row, target and platform of each anchor that a revision removes, or leaves behind in a rename."""
    removed = [each.key for each in revision.changes if each.new is None]
    added_targets = [each.key for each in revision.changes if each.old is None and each.key.kind == "target"]
    anchors = [key for key in removed if key.kind == "anchor"]
    dropped = [(key.row, key.target, key.platform) for key in anchors]
    for old in removed:
        if old.kind == "target" and added_targets:
            candidates = (*log.items(old.row), *anchors)
            own = [key for key in candidates if key.is_of("anchor", old.row) and key.target == old.target]
            dropped += [(new.row, new.target, key.platform) for new in added_targets for key in own]
    return list(dict.fromkeys(dropped))


def lost_anchors(log: EventLog, row: str) -> dict[str, list[str]]:
    """Return, for each of a row's targets, the platforms on which it had an anchor and has none now."""
    lost: dict[str, set[str]] = {}
    for stored in log.revisions:
        changes = stored.event.changes
        if not any(each.new is None for each in changes) or all(each.key.row != row for each in changes):
            continue
        items = log.items(row)
        for its_row, target, platform in anchors_dropped_by(log, stored.event):
            is_lost = Key.of("target", row, target) in items and Key.of("anchor", row, target, platform) not in items
            if its_row == row and is_lost and log.approvals(stored):
                lost.setdefault(target, set()).add(platform)
    return {target: sorted(platforms) for target, platforms in lost.items()}
