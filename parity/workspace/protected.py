"""The values that a verdict rests on, each with a key and a digest of its parsed form.

Receipts name them, staleness compares them, and the guard demands a revision when one changes.
"""

from dataclasses import dataclass
from typing import Any

from parity.host.files import sha256
from parity.schema.codec import digest, parse_json, plain
from parity.schema.row import Row
from parity.workspace.goldens import oracle_path
from parity.workspace.rows import read_row, row_path
from parity.workspace.suites import read_suite
from parity.workspace.tree import Tree

GOLDEN_KINDS = ("oracle", "anchor")


@dataclass(frozen=True, slots=True)
class Item:
    path: str
    digest: str
    value: Any = None
    """What a reviewer is shown. Goldens and source files are too large to carry here."""


Items = dict[str, Item]
"""By key: `kind:row`, `target:row/target`, `anchor:row/target/platform`, or a kind alone."""


def split_key(key: str) -> tuple[str, str, str]:
    """A key's kind, row and target. The last two may be empty."""
    kind, _, rest = key.partition(":")
    row, target, *_ = [*rest.split("/"), ""]
    return kind, row, target if kind in ("target", "anchor") else ""


def bears_on(key: str, row: str, target: str) -> bool:
    kind, key_row, key_target = split_key(key)
    return kind != "row" and key_row == row and key_target in ("", target)


def item(path: str, value: object) -> Item:
    return Item(path, digest(value), plain(value))


def row_items(tree: Tree, name: str, row: Row | None = None) -> Items:
    """Everything protected that belongs to one row. Its goldens count even where the row's file is gone."""
    items: Items = {}
    if row or tree.has(row_path(name)):
        row, path = row or read_row(tree, name), row_path(name)
        suite = read_suite(tree, row)
        items[f"row:{name}"] = item(path, {"owner": row.owner})
        items[f"pin:{name}"] = item(path, row.model)
        for case, settings in row.cases.items():
            items[f"prompts:{name}/{case}"] = item(settings.prompts, {**plain(settings), "lines": suite[case]})
        for target_name, target in row.targets.items():
            fields = {key: value for key, value in plain(target).items() if key != "description"}
            items[f"target:{name}/{target_name}"] = item(path, fields)
    if tree.has(path := oracle_path(name)):
        items[f"oracle:{name}"] = _golden_item(tree, path)
    for path in tree.list(anchors := f"goldens/{name}/anchors"):
        if path.endswith(".json"):
            items[f"anchor:{name}{path.removeprefix(anchors).removesuffix('.json')}"] = _golden_item(tree, path)
    return items


def _golden_item(tree: Tree, path: str) -> Item:
    """An intact golden has the digest of its JSON. Damage to its floats gives it another."""
    value = parse_json(tree.read(path), tree.label(path))
    if isinstance(value, dict) and isinstance(recorded := value.get("floats"), str):
        floats = f"{path.removesuffix('.json')}-{recorded[:12]}.safetensors"
        found = sha256(tree.read(floats)) if tree.has(floats) else None
        if found != recorded:
            return Item(floats, digest([value, found]))
    return Item(path, digest(value))


def inputs_of(items: Items, row: str, target: str, platform: str) -> dict[str, str]:
    """The digests that one target's verdict rests on, on one platform."""
    return {
        key: found.digest
        for key, found in items.items()
        if bears_on(key, row, target) and (not key.startswith("anchor:") or key.endswith(f"/{platform}"))
    }
