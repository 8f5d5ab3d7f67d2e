"""The protected values that differ between two trees, down to the settings that a change loosens."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec.structs import replace

from parity.errors import BadInput
from parity.review.log.event_log import EventLog
from parity.store.host.git import Repository
from parity.store.records.golden import Golden
from parity.store.records.keys import Key
from parity.store.records.review import Change, Revision
from parity.store.workspace.goldens import read_golden
from parity.store.workspace.items import Item, Items, digest_at
from parity.store.workspace.protected import row_items, workspace_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import ROW_KINDS, kind_of
from parity.store.workspace.rows import read_row, row_names, row_path
from parity.store.workspace.tree import FOLDERS, CommitTree, Tree

_ROW_ANYWHERE = re.compile(r"(?P<prefix>.*/|)models/[^/]+\.toml")
_ROW_OR_GOLDEN = re.compile(r"models/([^/.][^/]*)\.toml|goldens/([^/.][^/]*)/(?!proposed/).+")
_LOOSER_WHEN_LARGER = ("limits.", "timeout", "gate.atol", "gate.rtol", "timing.max_", "noise.")
_LOOSER_WHEN_SMALLER = ("gate.within",)
_LOOSER_WHEN_OFF = ("logprobs", "tokenize", "ignore_eos")
"""These are on unless a target sets them."""
_PRECISION = {"float32": 3, "float16": 2, "bfloat16": 1}
_DEFAULTS = {"timeout": 600}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """One tree's protected values: those of some rows, and of the workspace as a whole."""

    tree: Tree
    items: Items

    @classmethod
    def of(cls, tree: Tree, rows: list[str], prefix: str) -> "Snapshot":
        if isinstance(tree, CommitTree):
            folders = (folder for row in rows for folder in (f"goldens/{row}", f"specs/prompts/{row}"))
            texts = (path for folder in folders for path in tree.list(folder) if not path.endswith(".safetensors"))
            tree.prefetch([*map(row_path, rows), *texts])
        items = workspace_items(tree, prefix)
        for row in rows:
            items |= row_items(tree, row)
        return cls(tree, items)

    def digest(self, key: Key) -> str | None:
        return digest_at(self.items, key)


def tree_at(repository: Repository, commit: str) -> CommitTree:
    """Return the workspace as it is in a commit, even if it has since been moved to another folder."""
    tree = CommitTree(repository, commit)
    if row_names(tree):
        return tree
    paths = repository.fields("ls-tree", "-r", "-z", "--name-only", commit)
    rows_by_prefix: dict[str, list[str]] = {}
    for path in paths:
        if match := _ROW_ANYWHERE.fullmatch(path):
            rows_by_prefix.setdefault(match["prefix"], []).append(path)
    for prefix, rows in rows_by_prefix.items():
        was_workspace = any(path.startswith((f"{prefix}goldens/", f"{prefix}specs/")) for path in paths)
        still_there = any((repository.top / path).exists() for path in rows)
        if was_workspace and not still_there:
            return CommitTree(repository, commit, prefix)
    return tree


def differing_paths(workspace: Workspace, repository: Repository, base: CommitTree) -> set[str]:
    """Return the workspace's files that may differ from the base. Asking git keeps a large workspace quick."""
    if base.prefix != repository.prefix:
        on_disk = (path for folder in FOLDERS[1:] for path in workspace.list(folder))
        return {*base.blobs, *on_disk, *map(row_path, row_names(workspace))}
    found = repository.differing(base.commit, [repository.prefix + folder for folder in FOLDERS])
    return {path.removeprefix(repository.prefix) for path in found}


def touched_rows(workspace: Workspace, paths: Iterable[str]) -> list[str]:
    """Return the rows whose protected values may be in these files."""
    rows, specs = set(), set()
    for path in paths:
        if match := _ROW_OR_GOLDEN.fullmatch(path):
            rows.add(match[1] or match[2])
        elif path.startswith("specs/"):
            specs.add(path)
    if specs:
        # Parsing a thousand rows takes a second, so rows that cannot use the files are skipped. A row may name
        # one with escapes, and a row of another kind than a model may use files that it does not name.
        clues = {b"\\", b"\0", b"kind", *map(os.fsencode, specs | ROW_KINDS.keys() - {"model"})}
        for name in set(row_names(workspace)) - rows:
            text = workspace.read(row_path(name))
            if any(clue in text for clue in clues) and _uses(workspace, name, specs):
                rows.add(name)
    return sorted(rows)


def _uses(workspace: Workspace, name: str, specs: set[str]) -> bool:
    row = read_row(workspace, name)
    return any(kind_of(row).reads(row, path) for path in specs)


def staged_path(key: Key, new: str) -> str:
    """Return where a proposed golden with the digest `new` waits for its approval."""
    name = ".".join(filter(None, (key.kind, key.target, key.platform)))
    return f"goldens/{key.row}/proposed/{new[:12]}/{name}.json"


def find_staged(tree: Tree, key: Key, new: str) -> str:
    """Return where a proposed golden is. The first release staged all anchors with the same content in one file."""
    own, shared = staged_path(key, new), f"goldens/{key.row}/proposed/{new[:12]}/{key.kind}.json"
    return shared if not tree.has(own) and tree.has(shared) else own


def change_of(key: Key, old: Item | None, new: Item | None) -> Change:
    """Return the change from one item to another. None stands for a value that does not exist."""
    path = next(each.path for each in (new, old) if each)
    was, before = (old.digest, old.value) if old else (None, None)
    now, after = (new.digest, new.value) if new else (None, None)
    return Change(key, path, was, now, before, after)


def change_between(key: Key, old: Snapshot, new: Snapshot) -> Change:
    """Return how a value differs between two snapshots, and whether that refreshes a golden."""
    change = change_of(key, old.items.get(key), new.items.get(key))
    row = key.row
    before, after = golden_at(old.tree, old.items, key), golden_at(new.tree, new.items, key)
    same_prompts = _prompt_lines(old.items, row) == _prompt_lines(new.items, row)
    if key.kind == "anchor" and before and after and before.suite != after.suite:
        same_prompts = False  # the old anchor outlived an earlier edit of the prompts
    return replace(change, refresh=_same_files(row, old.items, new.items) and is_refresh(before, after, same_prompts))


def golden_at(tree: Tree, items: Items, key: Key) -> Golden | None:
    """Return the golden that a key names, or None if it names none that can be read."""
    if key in items and key.is_golden:
        with suppress(BadInput):
            return read_golden(tree, re.sub(r"-[0-9a-f]{12}\.safetensors$", ".json", items[key].path))
    return None


def _same_files(row: str, old: Items, new: Items) -> bool:
    pin = Key.of("pin", row)
    return pin in old and pin in new and old[pin].value.get("files") == new[pin].value.get("files")


def _prompt_lines(items: Items, row: str) -> list[object]:
    return [item.value["lines"] for key, item in items.items() if key.is_of("prompts", row)]


def is_refresh(old: Golden | None, new: Golden | None, same_prompts: bool) -> bool:
    """Return whether a prompt that both goldens have gets other IDs. Adding a prompt does not hide that."""
    if old is None or new is None:
        return False
    if (
        old.quantization
        and new.quantization
        and {*old.quantization.files.values()} != {*new.quantization.files.values()}
    ):
        return False
    before, after = ([(each.prompt_ids, each.ids) for each in golden.prompts] for golden in (old, new))
    if same_prompts:
        return before != after
    outputs: dict[tuple[int, ...], list[list[int]]] = {}
    for prompt, ids in before:
        outputs.setdefault(tuple(prompt), []).append(ids)
    for prompt, ids in after:
        earlier = outputs.get(tuple(prompt))
        if earlier and not any(_agree(ids, each) for each in earlier):
            return True
    return False


def _agree(one: list[int], other: list[int]) -> bool:
    """Return whether two outputs match as far as the shorter goes, so that another length is no refresh."""
    return one[: len(other)] == other[: len(one)]


def describe(change: Change) -> str:
    """Return a change in words, such as "the pin of qwen3 was changed"."""
    kind, name = change.key.kind, change.key.name
    verb = "changed"
    if change.old is None:
        verb = "added"
    elif change.new is None:
        verb = "removed"
    if kind == "target" or (kind == "row" and verb == "removed"):
        return f"the {kind} {name} was {verb}"
    thing = {"row": "owner", "quantized": "quantized golden", "workspace": "workspace's folder"}.get(kind, kind)
    of_name = f" of {name}" if name else ""
    was = "were" if kind in ("prompts", "signers", "runtimes", "checks", "tools") else "was"
    return f"the {thing}{of_name} {was} {verb}"


class Setting(NamedTuple):
    """A value under its dotted name. None stands for a value that is not set."""

    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.name}: {value_text(self.before)} -> {value_text(self.after)}"

    @property
    def is_loosened(self) -> bool:
        """Whether output that failed before may now pass. A limit that is set or unset counts, as it may be."""
        name = self.name
        before, after = (_DEFAULTS.get(name) if value is None else value for value in (self.before, self.after))
        if name.startswith(_LOOSER_WHEN_LARGER + _LOOSER_WHEN_SMALLER):
            if not (isinstance(before, int | float) and isinstance(after, int | float)):
                return True
            return after > before if name.startswith(_LOOSER_WHEN_LARGER) else after < before
        if name == "dtype":
            return _PRECISION.get(str(after), 0) < _PRECISION.get(str(before), 0)
        if name == "cases" and isinstance(after, list):
            return not isinstance(before, list) or not set(before) <= set(after)
        if name == "attention_sums":
            return bool(after != "float32")
        if name in ("required", "patch", "kernel_row"):
            return not after
        return (name == "gate" and after != "exact") or (name in _LOOSER_WHEN_OFF and after is False)


def value_text(value: Any) -> str:
    return "(not set)" if value is None else json.dumps(value, ensure_ascii=False)


def changed_settings(before: Any, after: Any, name: str = "") -> Iterator[Setting]:
    """Yield each value that differs between two tables, at any depth."""
    if before == after:
        return
    if not all(isinstance(value, dict | None) for value in (before, after)):
        yield Setting(name, before, after)
        return
    old, new = before or {}, after or {}
    for key in old | new:
        yield from changed_settings(old.get(key), new.get(key), f"{name}.{key}".lstrip("."))


def loosened_settings(change: Change) -> list[Setting]:
    """Return the settings of an edited target or contract that let more output pass."""
    if change.key.kind not in ("target", "contract") or change.before is None or change.after is None:
        return []
    return [each for each in changed_settings(change.before, change.after) if each.is_loosened]


def anchors_dropped_by(log: EventLog, revision: Revision) -> list[tuple[str, str, str]]:
    """Return the row, target and platform of each anchor that a revision removes, or leaves behind in a rename."""
    removed = [each.key for each in revision.changes if each.new is None]
    added_targets = [each.key for each in revision.changes if each.old is None and each.key.kind == "target"]
    anchors = [key for key in removed if key.kind == "anchor"]
    dropped = [(key.row, key.target, key.platform) for key in anchors]
    for old in removed:
        if old.kind == "target" and added_targets:
            candidates = (*log.items(old.row), *anchors)
            own = [key for key in candidates if key.is_of("anchor", old.row) and key.target == old.target]
            dropped += [(new.row, new.target, key.platform) for new in added_targets for key in own]
    return list(dict.fromkeys(dropped))


def lost_anchors(log: EventLog, row: str) -> dict[str, list[str]]:
    """Return, for each of a row's targets, the platforms on which it had an anchor and has none now."""
    lost: dict[str, set[str]] = {}
    for stored in log.revisions:
        changes = stored.event.changes
        if not any(each.new is None for each in changes) or all(each.key.row != row for each in changes):
            continue
        items = log.items(row)
        for its_row, target, platform in anchors_dropped_by(log, stored.event):
            is_lost = Key.of("target", row, target) in items and Key.of("anchor", row, target, platform) not in items
            if its_row == row and is_lost and log.approvals(stored):
                lost.setdefault(target, set()).add(platform)
    return {target: sorted(platforms) for target, platforms in lost.items()}
