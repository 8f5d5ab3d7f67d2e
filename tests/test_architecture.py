"""The rules of the layout that import-linter does not hold."""

import ast
import graphlib
from collections import Counter

import pytest

from testkit.project import CHECKOUT

PROGRAMS = ("controls", "starter", "shipped-tasks")
"""Folders of programs that parity only runs or copies."""
MODULES = {
    ".".join(path.relative_to(CHECKOUT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in sorted((CHECKOUT / "parity").rglob("*.py"))
    if not set(PROGRAMS) & set(path.parts[-3:-1])
}


def imports_of(tree):
    """The modules of parity that a module imports, inside its functions too, but not only for type checkers."""
    hints = [node for node in ast.walk(tree) if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    skipped = {inner for node in hints for inner in ast.walk(node)}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node not in skipped:
            for alias in node.names:
                yield from [name for name in (f"{node.module}.{alias.name}", node.module) if name in MODULES][:1]


def cycle_in(modules, depth):
    """A cycle among the packages of this depth, or None."""
    graph = {}
    for name, tree in modules.items():
        for other in imports_of(tree):
            own, theirs = (each.split(".")[:depth] for each in (name, other))
            if own != theirs and "parity" not in (name, other):
                graph.setdefault(".".join(own), set()).add(".".join(theirs))
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


@pytest.mark.parametrize("depth", [2, 3, 4])
def test_no_import_cycle(depth):
    assert cycle_in(MODULES, depth) is None


def test_a_cycle_inside_a_function_would_be_seen():
    planted = ast.parse("def late():\n    from parity.run.pipeline import run_jobs")
    assert cycle_in(MODULES | {"parity.errors": planted}, 3)


def test_no_two_classes_share_a_name():
    classes = (node.name for tree in MODULES.values() for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in Counter(classes).items() if count > 1] == []


def test_only_kernels_asks_whether_a_row_is_a_kernel():
    asking = {
        name
        for name, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute) and node.attr == "kernel" and not name.startswith("parity.kernels")
    }
    assert asking == {"parity.store.workspace.row_kind"}
