"""Reading the changelog and its configs, as they are and as they were in the base commit."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from parity.changelog.configs import Catalog, read_masters, read_workspace
from parity.changelog.document import Document
from parity.changelog.entries import ChangelogEntry, read_entries
from parity.changelog.links import repository_url
from parity.errors import BadInput
from parity.host.files import read_bytes
from parity.host.git import Repository
from parity.workspace.root import Workspace
from parity.workspace.tree import CommitTree


@dataclass(slots=True)
class Base:
    """The changelog and the configs as they were in the base commit."""

    entries: list[ChangelogEntry] = field(default_factory=list)
    unparsed: str = ""
    """The text of the entries that are not valid YAML. A pull request must be able to repair them."""
    catalog: Catalog = field(default_factory=Catalog)
    complete: bool = True
    """Whether every config could be read."""
    notes: list[str] = field(default_factory=list)


class Sources:
    def __init__(self, changelog: Path, configs: list[Path]) -> None:
        self.changelog = changelog
        self._masters = list({path.resolve(): path for path in configs}.values())
        self._workspace = None
        if all(path.suffix == ".toml" for path in configs):
            self._workspace = _find_workspace(configs)
            self.catalog = read_workspace(self._workspace, self._folder(self._workspace))
        elif toml := next((path for path in configs if path.suffix == ".toml"), None):
            raise BadInput(f"{toml} is a workspace's file, and the others are YAML. Give --config one kind only.")
        else:
            self.catalog = read_masters(Document(read_bytes(path), str(path)) for path in self._masters)
        if not self.catalog.configs:
            where = f"{self._workspace.root}/models" if self._workspace else ", ".join(map(str, configs))
            raise BadInput(f"there are no configs in {where}. Name the config files with --config.")

    @staticmethod
    def _folder(workspace: Workspace) -> str:
        return f"{os.path.relpath(workspace.root)}/".removeprefix("./")

    @cached_property
    def _repository(self) -> Repository | None:
        return Repository.around(self.changelog.resolve().parent)

    def remote(self) -> str | None:
        """Return the repository of git's remote. It is only a guess, because `origin` is often a fork."""
        for name in ("upstream", "origin"):
            if self._repository and (address := self._repository.ask("config", f"remote.{name}.url")):
                with suppress(BadInput):
                    return repository_url(address) if ":" in address else None
        return None

    def base(self, ref: str) -> Base:
        if self._repository is None:
            raise BadInput(f"comparing with {ref} needs git, and {self.changelog} is not in a git repository.")
        commit, base = _ForkPoint(self._repository, ref), Base()
        if (data := commit.read(self.changelog)) is not None:
            _read_changelog(data, f"{self.changelog} (in {ref})", base)
        if self._workspace:
            try:
                tree = CommitTree(self._workspace.need_repository("--base"), commit.id)
                tree.prefetch(tree.list("models"))
                base.catalog = read_workspace(tree, self._folder(self._workspace))
            except BadInput as error:
                base.complete = False
                base.notes.append(f"Images were not compared with the base: {error}")
            return base
        for path in self._masters:
            try:
                if (data := commit.read(path)) is not None:
                    for config in read_masters([Document(data, f"{path} (in {ref})")]).configs.values():
                        base.catalog.add(config)
            except BadInput as error:
                base.complete = False
                base.notes.append(f"The images of {path} were not compared with the base: {error}")
        return base


def _find_workspace(configs: list[Path]) -> Workspace:
    for path in configs:
        read_bytes(path)  # A mistyped name must not pass for the workspace around it.
    try:
        return Workspace.find(configs[0].parent if configs else None)
    except BadInput:
        raise BadInput("name the YAML config files with --config, or run this in a parity workspace.") from None


def _read_changelog(data: bytes, name: str, base: Base) -> None:
    try:
        base.entries = read_entries(Document(data, name))
    except BadInput as error:
        base.notes.append(f"The base was read one entry at a time: {error}")
        lines = 0
        for piece in re.split(rb"(?m)^(?=- )", data):
            try:
                for entry in read_entries(Document(piece, name)):
                    entry.line += lines
                    base.entries.append(entry)
            except BadInput:
                base.unparsed += piece.decode(errors="replace")
            lines += piece.count(b"\n")


class _ForkPoint:
    """The commit at which this branch left `ref`. What was added to `ref` since must not look removed here."""

    def __init__(self, repository: Repository, ref: str) -> None:
        if (tip := repository.commit(ref)) is None:
            raise BadInput(f"--base: git knows no commit '{ref}'. Fetch it; in actions/checkout, set fetch-depth: 0.")
        heads = ["HEAD", *filter(None, [repository.commit("MERGE_HEAD")])]
        # A shallow clone has no fork point. In CI its HEAD is a merge with the tip, so the tip is right.
        self.id = repository.ask("merge-base", tip, *heads) or tip
        self._repository = repository

    def read(self, path: Path) -> bytes | None:
        if not (real := path.resolve()).is_relative_to(top := self._repository.top.resolve()):
            raise BadInput(f"it is outside {top}.")
        name = real.relative_to(top).as_posix()
        blob = self._repository.blobs(self.id, [name]).get(name)
        if blob is None and (old := self._old_names.get(name)):
            blob = self._repository.blobs(self.id, [old]).get(old)
        return self._repository.contents([blob.id])[blob.id] if blob else None

    @cached_property
    def _old_names(self) -> dict[str, str]:
        fields = self._repository.fields("diff", "--name-status", "-M", "--diff-filter=R", "-z", self.id, "--")
        return dict(zip(fields[2::3], fields[1::3], strict=True))
