"""Reading commits, files and history from git."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from parity.errors import BadInput, CannotRun
from parity.store.host import process

LINK_MODE = "120000"


@dataclass(frozen=True, slots=True)
class Blob:
    mode: str
    id: str
    size: int


@dataclass(frozen=True, slots=True)
class Repository:
    top: Path
    prefix: str
    """The workspace's folder below `top`: empty, or ending in a slash."""

    @classmethod
    def around(cls, folder: Path) -> "Repository | None":
        """Return the repository that contains a folder, or None if there is none or git is not installed."""
        try:
            done = process.run(["git", "rev-parse", "--show-toplevel", "--show-prefix"], folder)
        except CannotRun:
            return None
        if done.returncode:
            return None
        top, prefix = os.fsdecode(done.stdout).split("\n")[:2]
        return cls(Path(top), prefix)

    def git(self, *args: str, stdin: bytes = b"") -> bytes:
        """Run git and return its output. Raise BadInput if it fails."""
        done = process.run(["git", "--no-optional-locks", "--literal-pathspecs", *args], self.top, stdin)
        if done.returncode:
            raise BadInput(f"git {args[0]} failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
        return done.stdout

    def ask(self, *args: str) -> str | None:
        """Run git and return its output as stripped text, or None if it fails."""
        done = process.run(["git", *args], self.top)
        return None if done.returncode else os.fsdecode(done.stdout).strip()

    def fields(self, *args: str) -> list[str]:
        """Run a git command that includes `-z`, and return the fields of its output."""
        return [field for field in os.fsdecode(self.git(*args)).split("\0") if field]

    def commit(self, ref: str) -> str | None:
        """Return the ID of the commit that `ref` names, or None."""
        return self.ask("rev-parse", "--verify", "--quiet", "--end-of-options", f"{ref}^{{commit}}")

    def commits_changing(self, path: str, most: int) -> list[str]:
        """Return the latest commits that changed one of the workspace's files, newest first."""
        return (self.ask("log", f"-{most}", "--format=%H", "--", self.prefix + path) or "").split()

    def matching(self, pattern: str) -> list[str]:
        """Return the files that a glob names from the workspace's folder, apart from those that git ignores."""
        listing = ["git", "ls-files", "-z", "--full-name", "--cached", "--others", "--exclude-standard", "--"]
        done = process.run([*listing, f":(glob){pattern}"], self.top / self.prefix)
        return os.fsdecode(done.stdout).split("\0")[:-1]

    def is_shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "true"

    def blobs(self, commit: str, paths: Sequence[str] = ()) -> dict[str, Blob]:
        """Return a commit's files by path."""
        found = {}
        for entry in self.fields("ls-tree", "-r", "-l", "-z", commit, "--", *paths):
            details, path = entry.split("\t", 1)
            mode, kind, name, size = details.split()
            if kind == "blob":
                found[path] = Blob(mode, name, int(size))
        return found

    def contents(self, ids: Sequence[str]) -> dict[str, bytes]:
        """Return the contents of blobs by their IDs."""
        data, start, found = self.git("cat-file", "--batch", stdin="\n".join(ids).encode()), 0, {}
        for name in ids:
            end = data.index(b"\n", start)
            size = data[start:end].split()[-1]
            if not size.isdigit():
                raise BadInput(f"git does not have object {name}. Fetch the full history.")
            start = end + int(size) + 2
            found[name] = data[end + 1 : start - 1]
        return found

    def differing(self, commit: str, paths: Sequence[str]) -> set[str]:
        """Return every file that may differ from `commit`: edited, untracked, ignored or hidden from the index."""
        edited = self.fields("diff", "--name-only", "--no-renames", "--no-ext-diff", "-z", commit, "--", *paths)
        listed = self.fields("ls-files", "-v", "-z", "--cached", "--others", "--", *paths)
        return {*edited, *(entry[2:] for entry in listed if entry[0] != "H")}

    def ever_committed(self, revisions: str, paths: Sequence[str]) -> dict[str, str]:
        """Return the files that these commits added, each with the oldest commit that added it."""
        log = ("log", "-m", "--full-history", "--no-renames", "--diff-filter=A", "--name-only", "-z", "--format=%x01%H")
        found, commit = {}, ""
        for field in self.fields(*log, revisions, "--", *paths):
            if field.startswith("\x01"):
                commit = field[1:]
            else:
                found[field.removeprefix("\n")] = commit
        return found

    @contextmanager
    def worktree(self, commit: str) -> Iterator[Path]:
        """Check `commit` out in a temporary folder, and remove it afterwards."""
        with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
            folder = Path(scratch) / "tree"
            self.git("worktree", "add", "--quiet", "--detach", str(folder), commit)
            try:
                yield folder
            finally:
                self.ask("worktree", "remove", "--force", "--force", str(folder))
