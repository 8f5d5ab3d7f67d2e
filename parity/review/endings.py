"""When a revision may end a finding that has no approved diagnosis: only once its target or its weights are gone."""

from typing import Any

from parity.review.log.event_log import EventLog, Finding
from parity.schema.changes import changed_keys
from parity.schema.review import Revision
from parity.workspace.items import split_key
from parity.workspace.rows import row_names

_NOT_WHAT_RUNS = frozenset(
    {"limits", "gate", "logprobs", "timeout", "reprompts", "cases", "ignore_eos", "tokenize"}
    | {"platform", "required", "sources"}
)


def what_remains(book: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return why a revision that claims to end a finding needs an approved diagnosis, or None if it needs none."""
    if revision.resolves[finding.id] == "retired":
        successor = _successor(book, revision, finding)
        return successor and f"its target lives on as {successor}"
    return None if _left_its_weights(book, revision, finding) else "its target and its weights remain"


def are_other_weights(before: dict[str, Any] | None, after: dict[str, Any]) -> bool:
    """Return whether two pins differ in content. Moving, renaming, adding or leaving out a file is no such change."""
    if before is None:
        return "kernel" not in after
    old, new = (set(pin.get("files", {}).values()) for pin in (before, after))
    return bool(old - new and new - old) or before.get("seeded") != after.get("seeded")


def _left_its_weights(book: EventLog, revision: Revision, finding: Finding) -> bool:
    key = f"pin:{finding.row}"
    if (now := book.items(finding.row).get(key)) is None:
        return True
    repins = [change for change in revision.changes if change.key == key]
    return now.digest != finding.first.inputs.get(key) and any(are_other_weights(c.before, now.value) for c in repins)


def _successor(book: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return a target that runs the same weights in the same way as the removed one, under another name."""
    changes = {change.key: change for change in revision.changes}
    removal = changes.get(f"target:{finding.row}/{finding.target}")
    if removal is None or removal.before is None:
        return None
    pin_key = f"pin:{finding.row}"
    pin = changes.get(pin_key)
    for row in [finding.row] if pin_key in book.items(finding.row) else row_names(book.trees[0]):
        items = book.items(row)
        now = items[f"pin:{row}"].value
        if pin and (are_other_weights(pin.before, now) or (pin.before or {}).get("kernel") != now.get("kernel")):
            continue
        for key, item in items.items():
            if key.startswith("target:") and key != removal.key:
                differences = set(changed_keys(removal.before, item.value))
                replaces_it = key in changes and changes[key].old is None and not differences & {"engine", "backend"}
                if replaces_it or differences <= _NOT_WHAT_RUNS:
                    return " ".join(split_key(key)[1:])
    return None
