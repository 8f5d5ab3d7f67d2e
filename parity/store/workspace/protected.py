"""Collecting the protected values of a row, and of the workspace as a whole."""

from collections.abc import Iterable

from parity.store.host.files import sha256
from parity.store.records.codec import digest, plain
from parity.store.records.keys import POLICY_KEY, SIGNERS_KEY, Key
from parity.store.records.row import Row
from parity.store.workspace.goldens import oracle_path, quantized_path, read_golden_json
from parity.store.workspace.images import RUNTIMES_PATH, read_runtimes
from parity.store.workspace.items import Item, Items, item, without_prose
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.rows import read_row, row_path
from parity.store.workspace.signers import POLICY, SIGNERS, Signer, read_policy, read_signers
from parity.store.workspace.tree import CommitTree, Tree


def row_items(tree: Tree, name: str, row: Row | None = None) -> Items:
    """Return the protected values of one row. Its goldens count even if the row's file is gone."""
    items: Items = {}
    if row or tree.has(row_path(name)):
        row, path = row or read_row(tree, name), row_path(name)
        items[Key.of("row", name)] = item(path, {"owner": row.owner})
        items |= kind_of(row).protected_values(tree, path, name, row)
        for target_name, target in row.targets.items():
            items[Key.of("target", name, target_name)] = item(path, without_prose(target))
    path = oracle_path(name)
    if tree.has(path):
        items[Key.of("oracle", name)] = _golden_item(tree, path)
    anchors = f"goldens/{name}/anchors"
    for path in tree.list(anchors):
        if path.endswith(".json"):
            target_and_platform = path.removeprefix(f"{anchors}/").removesuffix(".json")
            items[Key.of("anchor", name, target_and_platform)] = _golden_item(tree, path)
    quantized = f"goldens/{name}/quantized"
    for path in tree.list(quantized):
        target_name = path.removeprefix(f"{quantized}/").partition("/")[0]
        if path == quantized_path(name, target_name):
            items[Key.of("quantized", name, target_name)] = _golden_item(tree, path)
    return items


def _golden_item(tree: Tree, path: str) -> Item:
    """Return a golden's item. Its digest is that of its JSON, unless its file of floats is damaged or missing."""
    value = read_golden_json(tree, path)
    recorded = value.get("floats") if isinstance(value, dict) else None
    if isinstance(recorded, str) and not isinstance(tree, CommitTree):
        floats = f"{path.removesuffix('.json')}-{recorded[:12]}.safetensors"
        found = sha256(tree.read(floats)) if tree.has(floats) else None
        if found != recorded:
            return Item(floats, digest([value, found]))
    return Item(path, digest(value))


def signers_item(signers: Iterable[Signer]) -> Item | None:
    lines = sorted({signer.line for signer in signers})
    return item(SIGNERS, lines) if lines else None


def signing_items(tree: Tree) -> Items:
    """Return the signers and the policy. The default policy has no item, so spelling it out changes nothing."""
    items: Items = {}
    if signers := signers_item(read_signers(tree)):
        items[SIGNERS_KEY] = signers
    if settings := {name: value for name, value in plain(read_policy(tree)).items() if name != "format"}:
        items[POLICY_KEY] = item(POLICY, settings)
    return items


def workspace_items(tree: Tree, prefix: str) -> Items:
    """Return the protected values that belong to no row. `prefix` is the workspace's folder in its repository."""
    items = signing_items(tree) | {Key("workspace"): item("models", {"folder": prefix or "./"})}
    if runtimes := read_runtimes(tree):
        items[Key("runtimes")] = item(RUNTIMES_PATH, {name: without_prose(each) for name, each in runtimes.items()})
    return items
