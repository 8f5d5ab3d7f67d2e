"""A workspace's files, on disk or in a commit. Every reader works on either."""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from parity.errors import BadInput
from parity.store.host import files
from parity.store.host.git import LINK_MODE, Repository

FOLDERS = ("models", "goldens", "specs", "findings")
_LFS_POINTER = b"version https://git-lfs"


class Tree(ABC):
    """A workspace's files. Paths are relative to the workspace, with forward slashes."""

    def read(self, path: str) -> bytes:
        if not self.has(path):
            raise BadInput(f"{self.label(path)} is missing.")
        data = self._read(path)
        if data.startswith(_LFS_POINTER):
            raise BadInput(
                f"{self.label(path)} is a Git LFS pointer, not the file. Run `git lfs pull`, then `parity init` "
                "and `git add --renormalize .` to keep the workspace out of LFS."
            )
        return data

    def label(self, path: str) -> str:
        return path

    @abstractmethod
    def _read(self, path: str) -> bytes: ...

    @abstractmethod
    def has(self, path: str) -> bool: ...

    @abstractmethod
    def is_link(self, path: str) -> bool:
        """Return whether the path, or a folder on the way to it, is a symbolic link."""

    @abstractmethod
    def list(self, folder: str) -> list[str]:
        """Return every file below a folder, sorted, without those whose names start with a dot."""


class DiskTree(Tree):
    def __init__(self, root: Path) -> None:
        self.root = root

    def _read(self, path: str) -> bytes:
        return files.read_bytes(self.root / path)

    def has(self, path: str) -> bool:
        return os.path.lexists(f"{self.root}/{path}")

    def is_link(self, path: str) -> bool:
        return any(os.path.islink(f"{self.root}/{part}") for part in _with_parents(path))  # noqa: PTH114

    def list(self, folder: str) -> list[str]:
        found = []
        try:
            with os.scandir(f"{self.root}/{folder}") as entries:
                for entry in entries:
                    if not entry.name.startswith("."):
                        path = f"{folder}/{entry.name}"
                        found += self.list(path) if entry.is_dir(follow_symlinks=False) else [path]
        except (FileNotFoundError, NotADirectoryError):
            pass
        return sorted(found)


class CommitTree(Tree):
    def __init__(self, repository: Repository, commit: str, prefix: str | None = None) -> None:
        self.commit = commit
        self.prefix = repository.prefix if prefix is None else prefix
        self._repository = repository
        listed = repository.blobs(commit, [self.prefix + folder for folder in FOLDERS])
        self.blobs = {path.removeprefix(self.prefix): blob for path, blob in listed.items()}
        self._contents: dict[str, bytes] = {}
        self._below: dict[str, list[str]] = defaultdict(list)
        for path in sorted(self.blobs):
            if "/." not in path:
                for folder in _with_parents(path)[:-1]:
                    self._below[folder].append(path)

    def prefetch(self, paths: Iterable[str]) -> None:
        """Read many files with one call to git."""
        if wanted := {self.blobs[path].id for path in paths if path in self.blobs} - self._contents.keys():
            self._contents |= self._repository.contents(sorted(wanted))

    def label(self, path: str) -> str:
        return f"{path} (in commit {self.commit[:10]})"

    def _read(self, path: str) -> bytes:
        self.prefetch([path])
        return self._contents[self.blobs[path].id]

    def has(self, path: str) -> bool:
        return path in self.blobs

    def is_link(self, path: str) -> bool:
        return any(part in self.blobs and self.blobs[part].mode == LINK_MODE for part in _with_parents(path))

    def list(self, folder: str) -> list[str]:
        return self._below.get(folder, [])


def _with_parents(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
