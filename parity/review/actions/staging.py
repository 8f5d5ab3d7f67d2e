"""Staging a proposed golden beside the current one, and installing it once its revision is approved."""

from contextlib import suppress

from parity.errors import BadInput
from parity.review.diff.changes import find_staged, staged_path
from parity.schema.codec import digest, parse_json
from parity.schema.golden import Golden
from parity.schema.keys import Key
from parity.schema.review import Change, Revision
from parity.workspace.goldens import anchor_path, oracle_path, read_floats, read_golden, remove_golden, write_golden
from parity.workspace.items import digest_at
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace


def stage(workspace: Workspace, key: Key, golden: Golden, floats: bytes | None) -> None:
    write_golden(workspace, staged_path(key, digest(golden)), golden, floats)


def _not_yet_installed(workspace: Workspace, revision: Revision) -> list[Change]:
    """Return the staged changes that are not yet installed."""
    return [change for change in _staged(revision) if _installed(workspace, change.key) != change.new]


def _staged(revision: Revision) -> list[Change]:
    return [change for change in revision.changes if change.key in revision.staged]


def _installed(workspace: Workspace, key: Key) -> str | None:
    return digest_at(row_items(workspace, key.row), key)


def read_staged(workspace: Workspace, change: Change) -> tuple[Golden, bytes | None] | None:
    """Return a proposed golden and its floats, or None if the change removes a golden."""
    if change.new is None:
        return None
    path = find_staged(workspace, change.key, change.new)
    if not workspace.has(path):
        raise BadInput(f"the proposed golden {path} is not here. Its author must commit it, or propose it again.")
    if digest(parse_json(workspace.read(path), path)) != change.new:
        raise BadInput(f"{path} was edited after it was proposed. Restore it, or propose it again.")
    golden = read_golden(workspace, path)
    return golden, read_floats(workspace, path, golden)


def check_installable(workspace: Workspace, revision: Revision) -> None:
    for change in _not_yet_installed(workspace, revision):
        read_staged(workspace, change)
        if _installed(workspace, change.key) not in (change.old, None):
            raise BadInput(f"{change.path} has changed since this was proposed. Propose it again.")


def install(workspace: Workspace, revision: Revision) -> list[str]:
    """Install a revision's goldens, and return their paths. Repeating this finishes an interrupted approval."""
    installed = []
    for change in _not_yet_installed(workspace, revision):
        # The path follows from the key, which the guard checks, and not from `change.path`.
        key = change.key
        path = oracle_path(key.row) if key.kind == "oracle" else anchor_path(key.row, key.target, key.platform)
        if staged := read_staged(workspace, change):
            write_golden(workspace, path, *staged)
        else:
            remove_golden(workspace, path)
        installed.append(path)
    return installed


def unstage(workspace: Workspace, installed: Revision, others: list[Revision]) -> None:
    """Remove a revision's staged goldens, and the other proposals for them, which can no longer be approved."""
    replaced = {(change.key, change.old) for change in _staged(installed)}
    done, needed = set(), set()
    for change in (change for revision in (installed, *others) for change in _staged(revision)):
        if change.new and workspace.has(path := find_staged(workspace, change.key, change.new)):
            if (change.key, change.old) in replaced:
                done.add(path)
            elif _installed(workspace, change.key) == change.old:
                needed.add(path)
    for path in done - needed:
        with suppress(OSError):
            remove_golden(workspace, path)
