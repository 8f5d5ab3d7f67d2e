"""Files that parity wrote into the repository, such as reports and exported receipts.

While git does not track them they are no part of the source, so writing one makes no pass stale.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from parity.store.workspace.root import Workspace

_LIST = "reports"


def remember(workspace: Workspace, paths: Iterable[Path]) -> None:
    """Note that these files are outputs. Where the note cannot be written, they only make passes look stale."""
    if (repository := workspace.repository) is None:
        return
    inside = (path for path in map(Path.resolve, paths) if path.is_relative_to(repository.top))
    if new := {path.relative_to(repository.top).as_posix() for path in inside} - remembered(workspace):
        with suppress(OSError), (workspace.state / _LIST).open("ab") as file:
            file.write(b"".join(os.fsencode(name) + b"\0" for name in sorted(new)))


def remembered(workspace: Workspace) -> set[str]:
    """Return the outputs, by path from the top of the repository."""
    path = workspace.state / _LIST
    return set(os.fsdecode(path.read_bytes()).split("\0")[:-1]) if path.exists() else set()
