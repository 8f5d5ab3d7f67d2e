"""The configs that entries name, from master files or a workspace: as they are, and as they were in the base commit."""

import difflib
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from parity.changelog.document import Document, Node
from parity.changelog.entries import ChangelogEntry, read_entries
from parity.changelog.images import Image
from parity.changelog.links import repository_url
from parity.changelog.problems import ChangelogProblem, quoted
from parity.errors import BadInput
from parity.store.host.files import decode_text, read_bytes
from parity.store.host.git import Repository
from parity.store.records.codec import plain
from parity.store.workspace.images import RUNTIMES_PATH, read_runtimes, runtime_for
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row, row_names, row_path
from parity.store.workspace.tree import CommitTree, Tree

_IMAGE_SETTING = re.compile(r"\w*IMAGE\w*=(\S+)")


@dataclass(frozen=True, slots=True)
class Config:
    name: str
    image: str
    file: str
    line: int
    """The line on which the image is set."""
    fields: dict[str, Any]
    engine: str = ""
    other_images: tuple[str, ...] = ()
    """The images of single roles, such as a prefill worker or a client."""
    row: str = ""

    def same_image(self, other: "Config") -> bool:
        return Image.parse(self.image) == Image.parse(other.image)


@dataclass(slots=True)
class Catalog:
    """All configs, with the problems that were found while reading them."""

    configs: dict[str, Config] = field(default_factory=dict)
    names: dict[str, list[Config]] = field(default_factory=dict)
    """What each key stands for: one config, or a row's targets."""
    problems: list[ChangelogProblem] = field(default_factory=list)

    def add(self, config: Config) -> None:
        self.configs[config.name] = config
        self.names[config.name] = [config]
        if config.row:
            self.names.setdefault(config.row, []).append(config)

    def select(self, key: str) -> list[Config]:
        """Return the configs that a key names. A `*` in it matches any text."""
        if "*" not in key:
            return self.names.get(key, [])
        pattern = re.compile(translate(re.sub(r"[?\[]", r"[\g<0>]", key)))
        return list({c.name: c for name, found in self.names.items() if pattern.match(name) for c in found}.values())

    def covered(self, keys: Iterable[str]) -> dict[str, Config]:
        """Return the configs that any of the keys name."""
        return {config.name: config for key in keys for config in self.select(key)}

    def nearest(self, key: str) -> str | None:
        """Return the known name that is most like a key, or None."""
        key = key.lower().replace("*", "")[:200]
        by_lower = {name.lower(): name for name in self.names}
        # Pieces in common pick a few candidates, because difflib is slow over hundreds of similar names.
        few = sorted(by_lower, key=lambda name: len(_trigrams(key) ^ _trigrams(name)))[:8]
        return next((by_lower[name] for name in difflib.get_close_matches(key, few, n=1, cutoff=0.4)), None)


@cache
def _trigrams(text: str) -> frozenset[str]:
    return frozenset(text[start : start + 3] for start in range(len(text) - 2))


def read_masters(documents: Iterable[Document]) -> Catalog:
    """Read YAML files that map each config's name to its settings."""
    catalog, defined = Catalog(), dict[str, str]()
    for document in documents:
        root = document.root
        catalog.problems += [problem for _, problem in document.repeats]
        if root.value is None:
            continue
        if not isinstance(root.value, dict):
            raise document.error_at(root.start, "a config file maps each name to its settings, such as 'image'.")
        for name, node in root.value.items():
            if not isinstance(node.value, dict):
                continue  # A value that is only there to carry an anchor.
            line = document.line(root.keys[name])
            if name in defined:
                message = f"{quoted(name)} is also defined in {defined[name]}. Keep one."
                catalog.problems.append(ChangelogProblem("duplicate-config", document.name, line, message))
            defined[name] = f"{document.name}, line {line}"
            catalog.add(_master_config(document, name, node.value, line))
    return catalog


def _master_config(document: Document, name: str, settings: dict[str, Node], line: int) -> Config:
    fields = {key: node.plain() for key, node in settings.items()}
    if "image" in settings:
        line = document.line(settings["image"].start)
    image = fields.get("image") or ""
    if not isinstance(image, str):
        raise document.error_at(settings["image"].start, f"the image of {quoted(name)} must be one line of text.")
    others = tuple(dict.fromkeys(found for found in _images_in(fields, "") if found != image))
    return Config(name, image.strip(), document.name, line, fields, str(fields.get("framework") or name), others)


def _images_in(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _images_in(item, name)
    elif isinstance(value, list):
        for item in value:
            yield from _images_in(item, key)
    elif value and key.lower().endswith("image"):
        yield value
    elif value and (setting := _IMAGE_SETTING.fullmatch(value)):
        yield setting[1]


def read_workspace(tree: Tree, folder: str) -> Catalog:
    """Read a workspace's targets as configs.

    `folder` leads from the current folder to the workspace, and is empty or ends in a slash.
    """
    catalog, runtimes = Catalog(), read_runtimes(tree)
    lines = decode_text(tree.read(RUNTIMES_PATH), RUNTIMES_PATH).split("\n") if runtimes else []
    for row_name in row_names(tree):
        row, path = read_row(tree, row_name), row_path(row_name)
        shared = {"pin": plain(row.model), "cases": plain(row.cases)}
        if not row.targets:
            catalog.add(Config(row_name, "", folder + path, 1, shared))
        for name, target in row.targets.items():
            runtime = runtime_for(runtimes, target.backend, target.runtime, f"{tree.label(path)}: [targets.{name}]")
            image = runtime.image if runtime else ""
            line = next((number for number, text in enumerate(lines, 1) if image and image in text), 1)
            fields = {key: value for key, value in (shared | plain(target)).items() if key != "description"}
            file = folder + (RUNTIMES_PATH if runtime else path)
            catalog.add(Config(f"{row_name}/{name}", image, file, line, fields, target.engine, row=row_name))
    return catalog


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
        real = path.resolve()
        top = self._repository.top.resolve()
        if not real.is_relative_to(top):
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
