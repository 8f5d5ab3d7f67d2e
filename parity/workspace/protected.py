"""Collecting the protected values of a row."""

from parity.host.files import sha256
from parity.schema.codec import digest, parse_json, plain
from parity.schema.row import Row
from parity.workspace.goldens import oracle_path
from parity.workspace.items import Item, Items, item
from parity.workspace.rows import read_row, row_path
from parity.workspace.suites import read_suite
from parity.workspace.tree import Tree


def row_items(tree: Tree, name: str, row: Row | None = None) -> Items:
    """Everything protected that belongs to one row. Its goldens count even where the row's file is gone."""
    items: Items = {}
    if row or tree.has(row_path(name)):
        row, path = row or read_row(tree, name), row_path(name)
        suite = read_suite(tree, row)
        items[f"row:{name}"] = item(path, {"owner": row.owner})
        items[f"pin:{name}"] = item(path, {"kernel": row.kernel} if row.kernel else row.model)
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
