"""Which source files, or which dump of token IDs, a run was made from."""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from parity.errors import BadInput
from parity.store.host.files import HashCache, read_bytes, sha256
from parity.store.host.git import Repository
from parity.store.records.codec import digest
from parity.store.records.receipt import Source
from parity.store.workspace import outputs
from parity.store.workspace.root import Workspace

SCRIPT_SUFFIXES = {".py", ".pyz", ".sh", ".js", ".mjs", ".ts", ".rb", ".pl", ".jl", ".jar", ".wasm", ".so", ".dll"}
_CODE_SUFFIXES = SCRIPT_SUFFIXES | {
    *(".c", ".cc", ".cpp", ".cxx", ".h", ".hh", ".hpp", ".inc", ".inl", ".s", ".rs", ".go", ".zig", ".swift", ".mm"),
    *(".cu", ".cuh", ".ptx", ".hip", ".metal", ".cl", ".comp", ".wgsl", ".pyx", ".mojo", ".java", ".kt", ".cs"),
}
_LARGE = 16 << 20
_MOST_UNCOMMITTED = 256
_FULL_STAT = ("-c", "core.trustctime=true", "-c", "core.checkStat=default")
"""With other settings, git misses an edit that keeps a file's size and modification time."""

Contents = dict[str, str | None]
"""By path from the top of the repository: the ID that git would give the file, or None if it was deleted."""


class SourceTree:
    """The files of the working tree at one moment, apart from those that git ignores."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._repository = workspace, workspace.repository
        self._top = self._repository.top if self._repository else workspace.root
        self._prefix = self._repository.prefix if self._repository else ""
        self._files: Contents = {}
        self._changed: dict[str, bool] = {}
        """Each file that differs from HEAD, and whether git tracks it."""
        self._revision = None
        self._selected: dict[tuple[str, ...], Contents] = {}
        self._described: dict[tuple[str, ...], Source] = {}
        if self._repository:
            self._files, self._changed = _working_files(self._repository, workspace.hashes)
            self._revision = self._repository.commit("HEAD")
        outputs.remember(workspace, [self._top / path for path in self._changed if _is_our_stream(self._top / path)])
        self._outputs = outputs.remembered(workspace)

    def describe(self, patterns: Sequence[str] | None = None) -> Source | None:
        """Describe the files that a target's `sources` name, or by default the repository less parity's folders."""
        if not (key := tuple(patterns or ())) and not self._repository:
            return None
        if key not in self._described:
            files = self._sources(key)
            uncommitted = sorted(files.keys() & self._changed.keys(), key=lambda path: (not self._changed[path], path))
            self._described[key] = Source(
                self._revision,
                dirty=any(not self._is_output(path) for path in self._changed),
                tree=digest({path: content for path, content in files.items() if content}),
                uncommitted={path: files[path] for path in uncommitted[:_MOST_UNCOMMITTED]},
                code=digest({path: content for path, content in files.items() if content and is_code(path)}),
            )
        return self._described[key]

    def edited_since(self, timestamp: float, patterns: Sequence[str] | None) -> list[str]:
        """Return the uncommitted source files that were written or deleted after a moment."""
        source = self.describe(patterns)
        paths = ((name, self._top / name) for name in (source.uncommitted if source else ()))
        return [name for name, path in paths if not path.exists() or path.stat().st_mtime > timestamp]

    def code_newer_than(self, file: Path, patterns: Sequence[str] | None) -> list[str]:
        """Return the code, or the named sources, that changed after a file was written."""
        names = {name for name in self._sources(tuple(patterns or ())) if patterns or is_code(name)}
        own = os.path.relpath(file, self._top)
        names.discard(own)
        repository = self._repository
        if repository and own in self._files and own not in self._changed:
            is_rewritten = repository.fields("diff-files", "--name-only", "-z", "--", own)
            if not is_rewritten:  # git wrote it, so its time says nothing, but its commit does
                commit = repository.git("log", "-1", "--format=%H", "--", own).decode().strip()
                edited = repository.fields("diff", "--name-only", "--no-renames", "-z", commit, "--")
                return sorted(names & {*edited, *self._changed})
        written = file.stat().st_mtime_ns
        paths = {name: self._top / name for name in sorted(names)}
        return [name for name, path in paths.items() if path.exists() and path.stat().st_mtime_ns > written]

    def _sources(self, patterns: tuple[str, ...]) -> Contents:
        if patterns not in self._selected:
            if patterns:
                files = {path: content for pattern in patterns for path, content in self._matching(pattern).items()}
            else:
                files = {path: content for path, content in self._files.items() if _is_product(path, self._prefix)}
            files = {path: content for path, content in files.items() if not self._is_output(path)}
            for link in [path for path in files if os.path.islink(f"{self._top}/{path}")]:  # noqa: PTH114
                files |= self._behind(link)
            self._selected[patterns] = files
        return self._selected[patterns]

    def _behind(self, link: str) -> Contents:
        """Return the files that a symbolic link leads to, of which git knows nothing. Weights have their own pin."""
        place = (self._top / link).resolve()
        if self._top.resolve().is_relative_to(place):
            return {}
        found = {}
        for path in [place] if place.is_file() else files_below(place):
            if is_code(path.name) or path.stat().st_size <= _LARGE:
                name = path.relative_to(place) if path != place else PurePosixPath(link).name
                found[f"{link}/{name}"] = _content(path.resolve(), self._workspace.hashes)
        return found

    def _matching(self, pattern: str) -> Contents:
        """A pattern that names nothing in git's view may name ignored files, or those of a submodule."""
        names = self._repository.matching(pattern) if self._repository else []
        found = {name: self._files[name] for name in names if name in self._files}
        if not found:
            root = self._workspace.root
            search = partial(glob.glob, root_dir=root, recursive=True)
            hits = [*search(pattern), *search(f"{pattern}/**")]
            files = (root / name for name in hits if (root / name).is_file())
            found = {os.path.relpath(path, self._top): _content(path, self._workspace.hashes) for path in files}
        found = {path: content for path, content in found.items() if not _is_record(path, self._prefix)}
        if not any(found.values()):
            raise BadInput(f"no file matches '{pattern}' in the target's `sources`. Patterns start at the workspace.")
        return found

    def _is_output(self, path: str) -> bool:
        is_untracked = self._changed.get(path) is False
        return is_untracked and (path in self._outputs or path.endswith(".log"))


def is_code(path: str) -> bool:
    return os.path.splitext(path)[1].lower() in _CODE_SUFFIXES  # noqa: PTH122 (a Path each is too slow)


def files_below(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, apart from logs, hidden files and Python's caches."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        paths = (Path(parent, name) for name in names if not name.startswith(".") and not name.endswith(".log"))
        yield from (path for path in paths if path.is_file())


def describe_source(workspace: Workspace, patterns: Sequence[str] | None = None) -> Source | None:
    return SourceTree(workspace).describe(patterns)


def _working_files(repository: Repository, hashes: HashCache) -> tuple[Contents, dict[str, bool]]:
    """Return every file's content, and for those that differ from HEAD whether git tracks them."""
    records = repository.prefix + "findings/"
    entries = [entry.split("\t", 1) for entry in repository.fields("ls-files", "--stage", "-v", "-z")]
    files: Contents = {path: details.split()[2] for details, path in entries}
    status = repository.fields(*_FULL_STAT, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    changed = {entry[3:].rstrip("/"): entry[0] != "?" for entry in status if not entry.startswith(records, 3)}
    # git does not look at a file that is marked assume-unchanged or skip-worktree. A sparse checkout lacks the latter.
    for details, path in entries:
        if details[0] in "hsS" and path not in changed and not path.startswith(records):
            content = _content(repository.top / path, hashes)
            if content != files[path] and (content or details[0] == "h"):
                changed[path] = True
    return files | {path: _content(repository.top / path, hashes) for path in changed}, changed


def _is_our_stream(path: Path) -> bool:
    """Return whether stdout or stderr goes to this file, as after `> results.json`."""
    try:
        return any(os.path.samestat(path.stat(), os.fstat(descriptor)) for descriptor in (1, 2))
    except OSError:
        return False


def _is_record(path: str, prefix: str) -> bool:
    return path.startswith((prefix + "findings/", prefix + ".parity/")) or "__pycache__/" in path


def _is_product(path: str, prefix: str) -> bool:
    """Recording a finding or editing a row is no change to the software under test."""
    if path.startswith(prefix + "models/") and path.endswith(".toml"):
        return False
    return not path.startswith((prefix + "goldens/", prefix + "specs/")) and not _is_record(path, prefix)


def _content(path: Path, hashes: HashCache) -> str | None:
    """The ID that git would give this file, so that committing it changes nothing."""
    try:
        if path.is_symlink():
            return _blob_id(os.fsencode(path.readlink()))
        if path.is_dir():
            nested = Repository.around(path) if (path / ".git").exists() else None
            return _nested_content(nested, hashes) if nested else None
        return hashes.sha256(path) if path.stat().st_size > _LARGE else _blob_id(path.read_bytes())
    except OSError:
        return None


def _nested_content(repository: Repository, hashes: HashCache) -> str | None:
    """git records a submodule by its commit, which says all while the submodule is clean."""
    files, changed = _working_files(repository, hashes)
    return digest(files) if changed else repository.commit("HEAD")


def _blob_id(data: bytes) -> str:
    return hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False).hexdigest()


def dump_hash(path: Path) -> str | None:
    return hash_of_dump(path.name, read_bytes(path)) if path.is_file() else None


def hash_of_dump(name: str, data: bytes) -> str:
    """Return a dump's hash, which is the same in a checkout with Windows line ends."""
    return sha256(data.replace(b"\r\n", b"\n") if name.endswith(".json") else data)
