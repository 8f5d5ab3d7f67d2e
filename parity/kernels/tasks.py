"""Finding the kernel rows that a command names, starting a task, and copying those that parity ships."""

from pathlib import Path

import tomlkit

from parity.errors import BadInput, unknown
from parity.kernels.files import CONTRACT, read_contract, source_hash, task_names, task_path
from parity.kernels.plan import ENGINE
from parity.store.host.python import PACKAGE
from parity.store.records.codec import FORMAT, check_name
from parity.store.records.kernel_contract import Contract
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_row, row_names, row_path

_SHIPPED, _STARTER = PACKAGE / "kernels/shipped-tasks", PACKAGE / "kernels/starter"


def kernel_rows(workspace: Workspace, names: list[str], every: bool) -> dict[str, str]:
    """Return the task of each selected row. A name may be a row's or a task's, and `every` selects all rows."""
    if every == bool(names):
        raise BadInput("name the tasks, or pass --all, but not both.")
    # Another row that cannot be read stops only a search through all of them.
    by_row = names and all(workspace.has(row_path(name)) for name in names)
    rows = {
        name: task for name in (names if by_row else row_names(workspace)) if (task := read_row(workspace, name).kernel)
    }
    if every and not rows:
        raise BadInput("there are no kernel rows here. `parity kernel copy --all` adds the five that parity ships.")
    chosen = dict(rows) if every else {}
    for name in names:
        matching = {name: rows[name]} if name in rows else {row: task for row, task in rows.items() if task == name}
        if not matching:
            raise _no_such_task(workspace, name, [*rows, *rows.values()])
        chosen |= matching
    return chosen


def _no_such_task(workspace: Workspace, name: str, known: list[str]) -> BadInput:
    if name in task_names(workspace):
        return BadInput(f"no row tracks the task {name}. `parity kernel new {name}` writes one, and keeps its files.")
    if workspace.has(row_path(name)):
        return BadInput(f"{name} is a model row. Use `parity run {name}`.")
    if name in shipped():
        return BadInput(f"{name} is not in this workspace yet. `parity kernel copy {name}` adds it.")
    return unknown("kernel task", name, set(known))


def shipped() -> list[str]:
    """Return the names of the tasks that come with parity."""
    return sorted(path.parent.name for path in _SHIPPED.glob(f"*/{CONTRACT}"))


def new_task(workspace: Workspace, name: str, owner: str) -> list[str]:
    """Write a starter task and its row, and return the paths. A folder that has a contract gets only the row."""
    if workspace.has(row_path(check_name(name, "task"))):
        raise BadInput(f"{row_path(name)} already exists. Choose another name.")
    files = {} if workspace.has(task_path(name, CONTRACT)) else _files(_STARTER, name)
    return _write(workspace, name, files, owner)


def copy_tasks(workspace: Workspace, names: list[str], owner: str) -> list[str]:
    """Copy shipped tasks into the workspace, and return the paths.

    If any file would be overwritten, none is written.
    """
    for name in names:
        if name not in shipped():
            raise unknown("shipped task", name, shipped())
        if workspace.has(row_path(name)) and read_row(workspace, name).kernel != name:
            raise BadInput(f"{row_path(name)} already tracks something else.")
    copies = {name: _files(_SHIPPED / name, name) for name in names}
    for path, data in (file for files in copies.values() for file in files.items()):
        if workspace.has(path) and source_hash(workspace.read(path)) != source_hash(data):
            raise BadInput(f"{path} differs from the shipped file, so nothing was copied. Move it away first.")
    return [path for name, files in copies.items() for path in _write(workspace, name, files, owner)]


def _files(folder: Path, name: str) -> dict[str, bytes]:
    paths = sorted(path for path in folder.iterdir() if path.suffix in (".py", ".toml"))
    return {task_path(name, path.name): path.read_bytes() for path in paths}


def _write(workspace: Workspace, name: str, files: dict[str, bytes], owner: str) -> list[str]:
    """Write a task's missing files. The row comes last, so that an interruption leaves no row without its task."""
    owner = owner or workspace.git_user
    written = _write_missing(workspace, files)
    contract = read_contract(workspace, name)
    described = {f"specs/{name}.md": _spec(name, contract, owner), row_path(name): _row(name, contract, owner)}
    return written + _write_missing(workspace, {path: text.encode() for path, text in described.items()})


def _write_missing(workspace: Workspace, files: dict[str, bytes]) -> list[str]:
    missing = [path for path in files if not workspace.has(path)]
    for path in missing:
        workspace.write(path, files[path])
    return missing


def _row(name: str, contract: Contract, owner: str) -> str:
    targets: dict[str, dict[str, object]] = {
        backend: {"engine": ENGINE, "backend": backend, "dtype": contract.dtype} for backend in ("cpu", "cuda", "rocm")
    }
    options = tomlkit.inline_table()
    options["tools"] = ["compute-sanitizer"]
    targets["cuda-sanitized"] = targets["cuda"] | {"options": options}
    row = {"format": FORMAT, "description": contract.description, "owner": owner, "kernel": name, "targets": targets}
    return tomlkit.dumps(row)


def _spec(name: str, contract: Contract, owner: str) -> str:
    return (
        f"# {name}\n\nOwner: {owner or 'nobody yet'}\n\n## What is tracked\n\n{contract.description or name}.\n\n"
        f"## What must hold\n\nThe baseline and the candidate both meet `{task_path(name, CONTRACT)}`, against the "
        "float32 reference beside it.\n\n## Known limits\n\nThe `cpu` target interprets the small cases. It shows "
        "nothing about speed, or about the code that a GPU runs.\n"
    )
