"""The configs that entries name: from master files, or the rows and targets of a workspace."""

import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cache
from typing import Any

from parity.changelog.document import Document, Node
from parity.changelog.images import Image
from parity.changelog.problems import ChangelogProblem, quoted
from parity.host.files import decode_text
from parity.schema.codec import plain
from parity.workspace.rows import read_row, row_names, row_path
from parity.workspace.runtimes import RUNTIMES_PATH, read_runtimes, runtime_for
from parity.workspace.tree import Tree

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
    if not isinstance(image := fields.get("image") or "", str):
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
