"""A proposed golden waits beside the real one until its revision is approved."""

from contextlib import suppress

from parity.errors import BadInput
from parity.review.changes import digest_at
from parity.schema.codec import digest, parse_json
from parity.schema.golden import Golden
from parity.schema.review import Change, Revision
from parity.workspace.goldens import read_floats, read_golden, remove_golden, write_golden
from parity.workspace.items import split_key
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace


def staged_path(key: str, new: str) -> str:
    kind, row, _ = split_key(key)
    return f"goldens/{row}/proposed/{new[:12]}/{kind}.json"


def stage(workspace: Workspace, key: str, golden: Golden, floats: bytes | None) -> None:
    write_golden(workspace, staged_path(key, digest(golden)), golden, floats)


def waiting(workspace: Workspace, revision: Revision) -> list[Change]:
    """The staged changes that are not yet installed."""
    return [change for change in _staged(revision) if _installed(workspace, change.key) != change.new]


def _staged(revision: Revision) -> list[Change]:
    return [change for change in revision.changes if change.key in revision.staged]


def _installed(workspace: Workspace, key: str) -> str | None:
    return digest_at(row_items(workspace, split_key(key)[1]), key)


def read_staged(workspace: Workspace, change: Change) -> tuple[Golden, bytes | None] | None:
    """None where the change removes a golden."""
    if change.new is None:
        return None
    path = staged_path(change.key, change.new)
    if not workspace.has(path):
        raise BadInput(f"the proposed golden {path} is not here. Its author must commit it, or propose it again.")
    if digest(parse_json(workspace.read(path), path)) != change.new:
        raise BadInput(f"{path} was edited after it was proposed. Restore it, or propose it again.")
    golden = read_golden(workspace, path)
    return golden, read_floats(workspace, path, golden)


def check_installable(workspace: Workspace, revision: Revision) -> None:
    for change in waiting(workspace, revision):
        read_staged(workspace, change)
        if _installed(workspace, change.key) not in (change.old, None):
            raise BadInput(f"{change.path} has changed since this was proposed. Propose it again.")


def install(workspace: Workspace, revision: Revision) -> list[str]:
    """Safe to repeat, so an approval that was interrupted is finished by approving again."""
    installed = []
    for change in waiting(workspace, revision):
        # The key, which the guard checks, decides where it goes.
        kind, _, name = change.key.partition(":")
        row, _, place = name.partition("/")
        path = f"goldens/{row}/oracle.json" if kind == "oracle" else f"goldens/{row}/anchors/{place}.json"
        if staged := read_staged(workspace, change):
            write_golden(workspace, path, *staged)
        else:
            remove_golden(workspace, path)
        installed.append(path)
    for change in _staged(revision):
        _unstage(workspace, change)
    return installed


def drop_rivals(workspace: Workspace, installed: Revision, others: list[Revision]) -> None:
    """Other proposals to replace the same golden can no longer be approved."""
    replaced = {(change.key, change.old) for change in _staged(installed)}
    for revision in others:
        for change in _staged(revision):
            if (change.key, change.old) in replaced:
                _unstage(workspace, change)


def _unstage(workspace: Workspace, change: Change) -> None:
    if change.new:
        with suppress(OSError):
            remove_golden(workspace, staged_path(change.key, change.new))
