"""Reading and writing `models/<row>.toml`."""

from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.store.records.codec import FORMAT, check_name, check_tables, convert, parse_toml, plain
from parity.store.records.job import RunOptions
from parity.store.records.row import Case, Row, Target
from parity.store.records.target_table import parse_target
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import RowKind, kind_name, kind_of
from parity.store.workspace.tree import DiskTree, Tree


def row_path(name: str) -> str:
    return f"models/{name}.toml"


def row_names(tree: Tree) -> list[str]:
    # A user's models/ may also hold gigabytes of weights in subfolders, so a disk is not walked.
    if isinstance(tree, DiskTree):
        return sorted(path.stem for path in (tree.root / "models").glob("[!.]*.toml"))
    return sorted(path[7:-5] for path in tree.list("models") if path.endswith(".toml") and path.count("/") == 1)


def read_row(tree: Tree, name: str) -> Row:
    path = row_path(name)
    if "/" in name or not tree.has(path):
        raise unknown("row", name, row_names(tree))
    check_name(name, "row")
    where = tree.label(path)
    data = parse_toml(tree.read(path), where)
    row = parse_row(data, where)
    kind_of(row, where).check_row(row, set(data), where)
    return row


def read_model_row(tree: Tree, name: str) -> Row:
    """Read a row for a command that works on prompts, goldens or token IDs, and refuse a row of another kind."""
    row = read_row(tree, name)
    if not kind_of(row).has_goldens:
        raise BadInput(
            f"{name} is a {kind_name(row)} row, and only a model row has prompts, goldens and token IDs. "
            f"Use `parity run {name}`, whose receipt names any check that fails."
        )
    return row


def parse_row(data: dict[str, Any], where: str) -> Row:
    """Return the row that a parsed file describes. An error in a case or target is reported under its table's name."""
    tables = data.get("targets")
    try:
        row = convert(data | {"targets": {}} if isinstance(tables, dict) else data, Row, where)
    except BadInput:
        check_tables(data.get("cases"), Case, "case", where)
        raise
    parse = target_parser(kind_of(row, where))
    targets = {
        name: parse(table, f"{where}: [targets.{check_name(name, 'target')}]") for name, table in (tables or {}).items()
    }
    return replace(row, targets=targets)


def target_parser(kind: RowKind) -> Callable[[Any, str], Target]:
    """Return the function that reads a target's table. Only a model's targets may have an engine's own keys."""
    return partial(parse_target, has_engine=kind.has_goldens)


def target_of(row: Row, row_name: str, name: str) -> Target:
    if name not in row.targets:
        raise unknown("target", name, row.targets, row_path(row_name))
    return row.targets[name]


def read_job(workspace: Workspace, row_name: str, target_name: str, options: RunOptions | None = None) -> JobSpec:
    row = read_row(workspace, row_name)
    target_of(row, row_name, target_name)
    return JobSpec(workspace, row_name, row, target_name, options or RunOptions())


def render_row(row: Row) -> bytes:
    import tomlkit

    cases = {name: {"prompts": case.prompts, "tokens": case.tokens} for name, case in row.cases.items()}
    document = {"format": FORMAT, "description": row.description, "owner": row.owner} | plain(row) | {"cases": cases}
    return tomlkit.dumps(document).encode()
