"""Where goldens live, and reading and writing their JSON. The arrays are in `oracles`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from parity.errors import BadInput
from parity.host.files import sha256
from parity.schema.codec import convert, digest, parse_json, readable
from parity.schema.golden import Golden
from parity.schema.row import Row, Suite
from parity.workspace.root import Workspace
from parity.workspace.suites import suite_digest
from parity.workspace.tree import Tree


def oracle_path(row: str) -> str:
    return f"goldens/{row}/oracle.json"


def anchor_path(row: str, target: str, platform: str) -> str:
    return f"goldens/{row}/anchors/{target}/{platform}.json"


def quantized_path(row: str, target: str) -> str:
    """Return the path of a quantized target's golden. Each has a folder, since one name may begin with another."""
    return f"goldens/{row}/quantized/{target}/golden.json"


def floats_path(path: str, golden: Golden) -> str | None:
    """Return the path of a golden's arrays. It holds their hash, so replacing the JSON switches both at once."""
    return golden.floats and f"{path.removesuffix('.json')}-{golden.floats[:12]}.safetensors"


def read_golden(tree: Tree, path: str) -> Golden:
    value = read_golden_json(tree, path)
    with _reporting_corruption(path):
        return convert(value, Golden, tree.label(path))


def read_golden_json(tree: Tree, path: str) -> Any:
    data = tree.read(path)
    with _reporting_corruption(path):
        return parse_json(data, tree.label(path))


@contextmanager
def _reporting_corruption(path: str) -> Iterator[None]:
    try:
        yield
    except BadInput as error:
        raise BadInput(f"corrupt golden: {error} Restore it with `git checkout -- {path}`.") from None


def read_floats(tree: Tree, path: str, golden: Golden) -> bytes | None:
    if (floats := floats_path(path, golden)) is None:
        return None
    if not tree.has(floats):
        raise BadInput(f"corrupt golden: {tree.label(floats)} is missing. If git ignores it, run `parity init`.")
    if sha256(data := tree.read(floats)) != golden.floats:
        raise BadInput(
            f"corrupt golden: {tree.label(floats)} does not have the hash that {path} records. "
            f"Restore it with `git checkout -- {floats}`."
        )
    return data


def write_golden(workspace: Workspace, path: str, golden: Golden, floats: bytes | None = None) -> None:
    beside = floats_path(path, golden)
    if beside and floats:
        workspace.write(beside, floats)
    workspace.write(path, readable(golden))
    _remove_floats(workspace, path, keep=beside)


def remove_golden(workspace: Workspace, path: str) -> None:
    workspace.remove(path)
    _remove_floats(workspace, path)


def _remove_floats(workspace: Workspace, path: str, keep: str | None = None) -> None:
    for other in workspace.list(path.rpartition("/")[0]):
        if other != keep and other.startswith(path.removesuffix(".json") + "-") and other.endswith(".safetensors"):
            workspace.remove(other)


def pin_digest(row: Row) -> str:
    return digest(row.model.files)


def outdated(golden: Golden, row: Row, suite: Suite) -> str | None:
    """Return `pin` or `prompts` if that has changed since the golden was made."""
    if golden.pin != pin_digest(row):
        return "pin"
    return "prompts" if golden.suite != suite_digest(suite) else None


def read_current(tree: Tree, path: str, row_name: str, row: Row, suite: Suite) -> Golden:
    """Read a golden, refusing one that was not made for the row's present pin and prompts."""
    golden = read_golden(tree, path)
    if changed := outdated(golden, row, suite):
        raise BadInput(
            f"the {changed} of row '{row_name}' changed after {path} was made. Undo that edit, "
            f"or have it reviewed: `parity golden propose {row_name} --reason TEXT`."
        )
    return golden
