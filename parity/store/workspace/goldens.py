"""Where goldens live, and reading and writing their JSON. The arrays are in `oracles`.

After a row's prompts are edited, an anchor still applies to those that are unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from parity.errors import BadInput
from parity.store.host.files import sha256
from parity.store.records.codec import convert, digest, parse_json, readable
from parity.store.records.golden import Expected, Golden
from parity.store.records.row import Row, Suite
from parity.store.workspace.root import Workspace
from parity.store.workspace.tree import Tree

_MATCH_BY: tuple[Callable[[Expected], object], ...] = (
    lambda prompt: (prompt.prompt_ids, prompt.case, prompt.batch),
    lambda prompt: prompt.prompt_ids,
)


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
    data = tree.read(floats)
    if sha256(data) != golden.floats:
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
    return "prompts" if golden.suite != digest(suite) else None


def read_current(tree: Tree, path: str, row_name: str, row: Row, suite: Suite) -> Golden:
    """Read a golden, refusing one that was not made for the row's present pin and prompts."""
    golden = read_golden(tree, path)
    if changed := outdated(golden, row, suite):
        raise BadInput(
            f"the {changed} of row '{row_name}' changed after {path} was made. Undo that edit, "
            f"or have it reviewed: `parity golden propose {row_name} --reason TEXT`."
        )
    return golden


def read_anchor(tree: Tree, path: str, row_name: str, oracle: Golden, *, exact: bool) -> Golden:
    """Return an anchor with the oracle's prompts, in the oracle's order. `exact` is the target's gate without it."""
    anchor = read_golden(tree, path)
    if anchor.pin != oracle.pin:
        raise BadInput(
            f"the pin of row '{row_name}' changed after {path} was made. Undo that edit, "
            f"or have it reviewed: `parity golden propose {row_name} --reason TEXT`."
        )
    if anchor.suite == oracle.suite:
        if [each.prompt_ids for each in anchor.prompts] != [each.prompt_ids for each in oracle.prompts]:
            raise BadInput(f"corrupt golden: {path} does not hold the oracle's prompts. Restore it from git.")
        return anchor
    kept, prompts, held = unchanged_prompts(anchor, oracle), [], {}
    for index, prompt in enumerate(oracle.prompts):
        own = kept[index].output[: prompt.tokens] if index in kept else []
        has_ended = index in kept and (len(own) < kept[index].tokens or own[-1][0] in oracle.eos_ids)
        rest = [] if has_ended else prompt.output[len(own) :]
        prompts.append(replace(prompt, output=own + rest))
        if not has_ended and len(own) < prompt.tokens and not (exact and prompts[-1].ids == prompt.ids):
            held[index] = len(own)
    return replace(anchor, suite=oracle.suite, prompts=prompts, held=held)


def unchanged_prompts(anchor: Golden, oracle: Golden) -> dict[int, Expected]:
    """Return the anchor's entry for each of the oracle's prompts that it has, by the oracle's index."""
    left, kept = list(anchor.prompts), {}
    for key in _MATCH_BY:
        for index, prompt in enumerate(oracle.prompts):
            if index not in kept and (match := next((each for each in left if key(each) == key(prompt)), None)):
                kept[index] = match
                left.remove(match)
    return kept
