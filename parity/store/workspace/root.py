"""Finding the workspace, and the local state that it keeps out of git."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self

from parity.errors import BadInput
from parity.store.host.files import HashCache, user_cache, write_atomic
from parity.store.host.git import Repository
from parity.store.workspace.tree import DiskTree

if TYPE_CHECKING:
    from filelock import BaseFileLock


class Workspace(DiskTree):
    @classmethod
    def find(cls, start: Path | None = None) -> Self:
        """Walk up to the nearest folder with `models/`, preferring one that parity has set up."""
        start = (start or Path.cwd()).resolve()
        folders = []
        for folder in (start, *start.parents):
            if (folder / "models").is_dir():
                folders.append(folder)
            if (folder / ".git").exists():
                break
        for folder in folders:
            if (folder / "goldens").is_dir() or (folder / "specs").is_dir():
                return cls(folder)
        if folders:
            return cls(folders[0])
        raise BadInput(
            f"no workspace at or above {start}: none has a models/ folder. Run `parity init`, or pass -C DIR."
        )

    @property
    def git_user(self) -> str:
        return (self.repository and self.repository.ask("config", "user.email")) or ""

    @cached_property
    def state(self) -> Path:
        folder = self.root / ".parity"
        # A read-only clone or a full disk can still be read. Whoever goes on to write here gets the error.
        with suppress(OSError):
            if not (folder / ".gitignore").exists():
                write_atomic(folder / ".gitignore", b"*\n")
        return folder

    @cached_property
    def hashes(self) -> HashCache:
        """The cache of file hashes. A user's workspaces share it, as they share the weights."""
        return HashCache(user_cache() / "hashes.json")

    @cached_property
    def repository(self) -> Repository | None:
        return Repository.around(self.root)

    def need_repository(self, purpose: str) -> Repository:
        if self.repository is None:
            raise BadInput(f"{purpose} needs git, and {self.root} is not in a git repository.")
        return self.repository

    @cached_property
    def _lock(self) -> "BaseFileLock":
        from filelock import FileLock

        return FileLock(self.state / "lock")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold this while deciding what to write from what is there. A killed holder releases it."""
        with self._lock:
            yield

    def write(self, path: str, data: bytes) -> None:
        write_atomic(self.root / path, data)

    def remove(self, path: str) -> None:
        """Delete a file, and the folders that this leaves empty."""
        (self.root / path).unlink(missing_ok=True)
        for folder in Path(path).parents[:-2]:
            try:
                (self.root / folder).rmdir()
            except OSError:
                break
