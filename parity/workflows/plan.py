"""Which targets a command line asks for."""

import re
from dataclasses import dataclass, field
from typing import get_args

from parity.errors import BadInput, unknown
from parity.schema.row import Backend, Row, Target
from parity.workspace.root import Workspace
from parity.workspace.rows import read_row, row_names, row_path, target_of


@dataclass(frozen=True, slots=True)
class Selection:
    rows: list[str] = field(default_factory=list)
    every_row: bool = False
    backend: str | None = None
    target: str | None = None
    shard: str | None = None

    @property
    def names_targets(self) -> bool:
        """Then each target must run. Otherwise those that cannot are only listed."""
        return not self.every_row and bool(self.backend or self.target)


@dataclass(frozen=True, slots=True)
class JobSpec:
    row_name: str
    row: Row
    target_name: str

    @property
    def target(self) -> Target:
        return self.row.targets[self.target_name]

    def __str__(self) -> str:
        return f"{self.row_name} {self.target_name}"


@dataclass(frozen=True, slots=True)
class Plan:
    tasks: list[JobSpec]
    unreadable: dict[str, str]
    """Why each of these rows cannot be read. With --all, it does not stop the others."""


def task_for(workspace: Workspace, row_name: str, target_name: str) -> JobSpec:
    row = read_row(workspace, row_name)
    target_of(row, row_name, target_name)
    return JobSpec(row_name, row, target_name)


def plan(workspace: Workspace, selection: Selection) -> Plan:
    whole = _whole(workspace, selection)
    return whole if selection.shard is None else Plan(_shard(whole.tasks, selection.shard), whole.unreadable)


def _shard(tasks: list[JobSpec], shard: str) -> list[JobSpec]:
    """Dealt out by backend, so that each part gets its share of what a machine can run."""
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 2/4, not '{shard}'.")
    dealt = sorted(tasks, key=lambda task: (task.target.backend, task.row_name, task.target_name))
    return dealt[int(match[1]) - 1 :: int(match[2])]


def _whole(workspace: Workspace, selection: Selection) -> Plan:
    if selection.every_row == bool(selection.rows):
        raise BadInput("name the rows to run, or pass --all, but not both.")
    if selection.backend and selection.target:
        raise BadInput("pass --backend or --target, not both.")
    if selection.every_row:
        return _every_row(workspace, selection)
    tasks = []
    for name in dict.fromkeys(selection.rows):
        if named := selection.target or selection.backend:
            tasks.append(task_for(workspace, name, named))
        elif (row := read_row(workspace, name)).targets:
            tasks += [JobSpec(name, row, target) for target in row.targets]
        else:
            raise BadInput(f"{row_path(name)} has no targets. Add a [targets.NAME] table.")
    return Plan(tasks, {})


def _every_row(workspace: Workspace, selection: Selection) -> Plan:
    if selection.backend not in (None, *get_args(Backend)):
        raise unknown("backend", str(selection.backend), get_args(Backend))
    tasks, unreadable = [], {}
    for name in row_names(workspace):
        try:
            row = read_row(workspace, name)
        except BadInput as error:
            unreadable[name] = str(error)
        else:
            tasks += [JobSpec(name, row, target) for target in row.targets]
    if selection.target:
        chosen = [task for task in tasks if task.target_name == selection.target]
        if not chosen:
            raise unknown("target", selection.target, {task.target_name for task in tasks})
        return Plan(chosen, unreadable)
    return Plan([task for task in tasks if selection.backend in (None, task.target.backend)], unreadable)
