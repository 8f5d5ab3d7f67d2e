"""Finding the kernel rows that a command line names."""

from parity.errors import BadInput, unknown
from parity.kernels.files import task_names
from parity.kernels.tasks import shipped
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_names, row_path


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
