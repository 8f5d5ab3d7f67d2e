"""What git knows of the sources: their versions, their edits, and where a branch left the trunk.

Paths start at the top of the repository.
"""

import os
from collections.abc import Collection, Iterator
from typing import NamedTuple

from parity.errors import BadInput
from parity.store.host.git import Repository

Versions = dict[str, str]
"""git's object ID for each file or submodule that exists."""
_TRUNKS = ("origin/HEAD", "origin/main", "origin/master", "main", "master")


class Edit(NamedTuple):
    commit: str
    path: str
    old: str | None
    new: str | None


class SourceHistory:
    def __init__(self, repository: Repository) -> None:
        self.repository = repository
        self._commits: dict[str, Versions] = {}

    def in_commit(self, commit: str) -> Versions:
        if commit not in self._commits:
            entries = (entry.split("\t", 1) for entry in self.repository.fields("ls-tree", "-r", "-z", commit))
            self._commits[commit] = {path: details.split()[2] for details, path in entries}
        return self._commits[commit]

    def in_index(self) -> Versions:
        entries = (entry.split("\t", 1) for entry in self.repository.fields("ls-files", "--stage", "-z"))
        return {path: details.split()[1] for details, path in entries}

    def on_disk(self, paths: Collection[str]) -> Versions:
        top, git, found = self.repository.top, self.repository.git, {}
        regular = [path for path in paths if (top / path).is_file() and not (top / path).is_symlink()]
        if regular:
            found = dict(zip(regular, git("hash-object", "--", *regular).decode().split(), strict=True))
        for path in paths:
            if (top / path).is_symlink():
                found[path] = git("hash-object", "--stdin", stdin=os.fsencode((top / path).readlink())).decode().strip()
            elif (top / path / ".git").exists():
                nested = Repository(top / path, "")
                found[path] = f"{nested.commit('HEAD')}{'-edited' if nested.ask('status', '--porcelain') else ''}"
        return found

    def edited_since(self, commit: str) -> list[str]:
        """Return the tracked files that differ on disk from a commit."""
        return self.repository.fields("diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", commit, "--")

    def untracked(self) -> list[str]:
        return self.repository.fields("ls-files", "--others", "--exclude-standard", "-z")

    def can_be_added(self, path: str) -> bool:
        """Return whether git would add a file: it exists, and is neither ignored nor in a submodule."""
        return bool(self.repository.git("ls-files", "--cached", "--others", "--exclude-standard", "--", path))

    def added_in(self, path: str, head: str) -> str | None:
        """Return the commit that brought a file to the first-parent line of `head`."""
        log = self.repository.git("log", "--first-parent", "--format=%H", head, "--", path).decode().split()
        return log[-1] if log else None

    def edits(self, start: str, head: str) -> Iterator[Edit]:
        """Yield each change to a file on the first-parent line from `start` to `head`, oldest first."""
        log = ("log", "--first-parent", "-m", "--reverse", "--raw", "--no-abbrev", "--no-renames", "-z", "--format=%H")
        fields, commit = iter(self.repository.fields(*log, f"{start}..{head}", "--")), ""
        for field in fields:
            if field.lstrip().startswith(":"):
                old, new = (name if name.strip("0") else None for name in field.split()[2:4])
                yield Edit(commit, next(fields), old, new)
            else:
                commit = field.strip()

    def changed_back(
        self, edits: list[Edit], watched: set[str], head: str, forgiven_at: Collection[str | None]
    ) -> set[str]:
        """Return the watched files that these edits, or edits on disk since `head`, took back to an earlier version.

        Whatever had come back by one of the commits `forgiven_at` does not count.
        """
        earlier: dict[str, set[str]] = {}
        returned: set[str] = set()
        for edit in edits:
            if edit.path in watched:
                returned.discard(edit.path)
                if edit.new in earlier.get(edit.path, ()):
                    returned.add(edit.path)
                if edit.old:
                    earlier.setdefault(edit.path, set()).add(edit.old)
            if edit.commit in forgiven_at:
                returned.clear()
        edited = earlier.keys() & self.edited_since(head)
        on_disk = {path for path, version in self.on_disk(edited).items() if version in earlier[path]}
        return (returned - edited) | on_disk

    def is_source(self, path: str) -> bool:
        """Return whether a file may be part of the engine or kernel: it is neither prose nor parity's own."""
        prefix = self.repository.prefix
        if path.endswith((".md", ".rst")) or "__pycache__/" in path:
            return False
        if path.startswith(prefix + "specs/kernels/"):
            return "/candidate" in path.removeprefix(prefix + "specs/kernels/")
        is_row = path.startswith(prefix + "models/") and path.endswith(".toml")
        return not is_row and not path.startswith((prefix + "findings/", prefix + "goldens/", prefix + "specs/"))


def differing(one: Versions, other: Versions) -> set[str]:
    """Return the paths whose versions differ, including those that only one side has."""
    return {path for path, _ in one.items() ^ other.items()}


def merge_base(repository: Repository, ref: str) -> tuple[str, str]:
    """Return the commit that `ref` names, and the commit at which HEAD left it."""
    if repository.is_shallow():
        raise BadInput(
            "this is a shallow clone, which hides history. "
            "Run `git fetch --unshallow`, or check out with fetch-depth: 0."
        )
    if not (tip := repository.commit(ref)):
        raise BadInput(f"unknown base '{ref}'. Fetch it, or name a commit that this clone has, such as origin/main.")
    if not (base := repository.ask("merge-base", tip, "HEAD")):
        raise BadInput(f"HEAD shares no history with the base '{ref}'. Name the branch that this one will merge into.")
    return tip, base


def fork_point(repository: Repository, head: str) -> str | None:
    """Return where HEAD left the trunk, or None if no trunk is known or HEAD is a trunk without a remote."""
    for trunk in _TRUNKS:
        if fork := repository.ask("merge-base", trunk, head):
            return fork if fork != head or trunk.startswith("origin/") else None
    return None
