"""When a revision may end a finding that has no approved diagnosis: only once its target or its weights are gone."""

from typing import Any

from parity.review.log.event_log import EventLog, Finding
from parity.schema.changes import changed_keys
from parity.schema.keys import Key
from parity.schema.review import Revision
from parity.schema.row import Pin
from parity.workspace.rows import row_names

_FIELDS_THAT_ONLY_JUDGE = frozenset(
    {"limits", "gate", "logprobs", "timeout", "reprompts", "cases", "ignore_eos", "tokenize"}
    | {"platform", "required", "sources", "attention_sums"}
)


def why_diagnosis_is_needed(log: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return why a revision that claims to end a finding needs an approved diagnosis, or None if it needs none."""
    if revision.resolves[finding.id] == "retired":
        successor = _successor(log, revision, finding)
        return successor and f"its target lives on as {successor}"
    return None if _has_other_weights(log, revision, finding) else "its target and its weights remain"


def are_other_weights(before: dict[str, Any] | None, after: dict[str, Any]) -> bool:
    """Return whether two pins differ in content. Moving, renaming, adding or leaving out a file is no such change."""
    if before is None:
        return _pins_weights(after)
    old, new = (set(pin.get("files", {}).values()) for pin in (before, after))
    return bool(old - new and new - old) or before.get("seeded") != after.get("seeded")


def _pins_weights(pin: dict[str, Any]) -> bool:
    return pin.keys() <= set(Pin.__struct_fields__)


def _pins_something_else(before: dict[str, Any] | None, after: dict[str, Any]) -> bool:
    """Return whether two pins differ. Weights are compared by content, and any other pin as it is written."""
    if _pins_weights(before or {}) and _pins_weights(after):
        return are_other_weights(before, after)
    return before != after


def _has_other_weights(log: EventLog, revision: Revision, finding: Finding) -> bool:
    key = finding.pin_key
    if (now := log.items(finding.row).get(key)) is None:
        return True
    repins = [change for change in revision.changes if change.key == key]
    return now.digest != finding.first.inputs.get(key) and any(are_other_weights(c.before, now.value) for c in repins)


def _successor(log: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return a target that runs the same weights in the same way as the removed one, under another name."""
    changes = {change.key: change for change in revision.changes}
    removal = changes.get(finding.target_key)
    if removal is None or removal.before is None:
        return None
    pin_key = finding.pin_key
    pin = changes.get(pin_key)
    for row in [finding.row] if pin_key in log.items(finding.row) else row_names(log.trees[0]):
        items = log.items(row)
        now = items[Key.of("pin", row)].value
        if pin and _pins_something_else(pin.before, now):
            continue
        for key, item in items.items():
            if key.kind == "target" and key != removal.key:
                differences = set(changed_keys(removal.before, item.value))
                replaces_it = key in changes and changes[key].old is None and not differences & {"engine", "backend"}
                if replaces_it or differences <= _FIELDS_THAT_ONLY_JUDGE:
                    return f"{key.row} {key.target}"
    return None
