"""How a target's protected values have changed since one of its findings was opened."""

from contextlib import suppress

from msgspec.structs import replace

from parity.errors import BadInput
from parity.review.diff.changes import (
    change_of,
)
from parity.review.log.chains import approved_changes
from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.closings import unapproved_inputs
from parity.schema.changes import changed_keys
from parity.schema.keys import Key
from parity.schema.review import Change
from parity.workspace.items import Item, digest_at, inputs_of
from parity.workspace.protected import row_items
from parity.workspace.rows import row_path
from parity.workspace.tree import CommitTree

_COMMITS_SEARCHED = 20


def current_inputs(log: WorkingEventLog, finding: Finding) -> dict[str, str]:
    """Return the digests that a run of the finding's target would rest on now."""
    return inputs_of(log.items(finding.row), finding.row, finding.target, finding.first.platform)


def changed_inputs(log: WorkingEventLog, finding: Finding) -> list[Key]:
    """Return the keys whose values are no longer those that the finding failed with."""
    return sorted(map(Key, changed_keys(finding.first.inputs, current_inputs(log, finding))))


def changes_since_failure(log: WorkingEventLog, finding: Finding, *, supersede: bool) -> list[Change]:
    """Return the changes that were made without naming a finding, as when it was opened on another branch."""
    items, first = log.items(finding.row), finding.first
    changed = changed_inputs(log, finding)
    same_inputs = not any(key.kind in ("pin", "prompts") for key in changed)
    if not supersede and finding.target_key in items:
        changed = unapproved_inputs(log, finding, current_inputs(log, finding), first.platform)
    found = []
    for key in changed:
        old = _as_it_failed(log, finding, key)
        refresh = same_inputs and key.is_golden and bool(old and digest_at(items, key))
        found.append(replace(change_of(key, old, items.get(key)), refresh=refresh))
    return found


def _as_it_failed(log: WorkingEventLog, finding: Finding, key: Key) -> Item | None:
    """Return a value as it was at the failure, which stores only its digest, from a revision or a recent commit."""
    if (digest := finding.first.inputs.get(key)) is None:
        return None
    for _, change in approved_changes(log, key):
        if change.old == digest:
            return Item(change.path, digest, change.before)
    if repository := log.workspace.repository:
        output = repository.ask(
            "log", f"-{_COMMITS_SEARCHED}", "--format=%H", "--", repository.prefix + row_path(finding.row)
        )
        for commit in (output or "").split():
            with suppress(BadInput):
                items = row_items(CommitTree(repository, commit), finding.row)
                if digest_at(items, key) == digest:
                    return items[key]
    return Item(row_path(finding.row), digest)
