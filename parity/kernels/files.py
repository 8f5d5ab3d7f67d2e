"""A kernel task's files under `specs/kernels/<task>/`, and which of them are protected."""

from pathlib import Path

from parity.errors import BadInput, unknown
from parity.store.host.files import sha256
from parity.store.records.codec import check_name, check_tables, convert, parse_toml
from parity.store.records.kernel_contract import Contract
from parity.store.records.kernel_report import Tool, Tools
from parity.store.records.keys import Key
from parity.store.workspace.items import Item, Items, item, without_prose
from parity.store.workspace.tree import Tree

TASKS = "specs/kernels"
CONTRACT, CANDIDATE = "contract.toml", "candidate.py"
TOOLS = "specs/kernels/tools.toml"
_KEY_KINDS = {"reference.py": "reference", "checks.py": "checks", "baseline.py": "baseline"}


def task_path(task: str, name: str = "") -> str:
    return f"{TASKS}/{task}/{name}".removesuffix("/")


def task_names(tree: Tree) -> list[str]:
    parts = (path.split("/") for path in tree.list(TASKS))
    return [path[2] for path in parts if path[3:] == [CONTRACT]]


def read_contract(tree: Tree, task: str) -> Contract:
    path = task_path(check_name(task, "task"), CONTRACT)
    if not tree.has(path):
        if tree.list(task_path(task)):
            raise BadInput(f"{tree.label(path)} is missing.")
        raise unknown("kernel task", task, task_names(tree), tree.label(TASKS))
    return convert(parse_toml(tree.read(path), tree.label(path)), Contract, tree.label(path))


def parse_tools(data: bytes, where: str) -> dict[str, Tool]:
    """Parse a tools.toml file."""
    parsed = parse_toml(data, where)
    check_tables(parsed.get("tools"), Tool, "tool", where)
    return convert(parsed, Tools, where).tools


def read_tools(tree: Tree) -> dict[str, Tool]:
    """Return the tools that the workspace declares, without those that parity ships."""
    return parse_tools(tree.read(TOOLS), tree.label(TOOLS)) if tree.has(TOOLS) else {}


def source_hash(data: bytes) -> str:
    """Return a source file's hash, which is the same in a checkout with Windows line ends."""
    return sha256(data.replace(b"\r\n", b"\n"))


def shown_path(root: Path, path: Path) -> str:
    """Return a path relative to the workspace if it lies inside, and otherwise in full."""
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def task_files(tree: Tree, task: str) -> list[str]:
    """Return the files that can affect a task's verdict, by their paths from the task's folder."""
    names = (path.removeprefix(task_path(task) + "/") for path in tree.list(task_path(task)))
    return [name for name in names if _bears_on_verdicts(name)]


def _bears_on_verdicts(name: str) -> bool:
    """Return False for prose, editors' backups and Python's caches."""
    return "__pycache__" not in name.split("/") and not name.endswith((".md", "~"))


def is_candidate_file(name: str) -> bool:
    """Return whether a file is the candidate or one of its helpers, which may change without review.

    A helper's name starts with `candidate`, as in `candidate_tiles.py` or `candidate/gemm.hip`.
    """
    return name.startswith("candidate")


def is_protected(name: str) -> bool:
    """Return whether a change to this file, named from the task's folder, needs review."""
    return _bears_on_verdicts(name) and not is_candidate_file(name)


def kernel_items(tree: Tree, row_name: str, task: str) -> Items:
    """Return a task's protected values. Any unknown file counts as part of the reference, which could import it."""
    contract = without_prose(read_contract(tree, task))
    items: Items = {Key.of("contract", row_name): item(task_path(task, CONTRACT), contract)}
    for name in task_files(tree, task):
        if name != CONTRACT and not is_candidate_file(name):
            key = Key.of(_KEY_KINDS[name], row_name) if name in _KEY_KINDS else Key.of("reference", row_name, name)
            path = task_path(task, name)
            items[key] = Item(path, source_hash(tree.read(path)))
    if tools := read_tools(tree):
        items[Key.of("tools", row_name)] = item(TOOLS, tools)
    return items
