"""Which jobs a command line asks for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

from parity.errors import BadInput, unknown
from parity.run.result import MustRun, RunResult
from parity.store.records.job import RunOptions
from parity.store.records.row import Backend
from parity.store.workspace.images import named_runtime
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_row, row_names, row_path


@dataclass(frozen=True, slots=True)
class Selection:
    rows: list[str] = field(default_factory=list)
    every_row: bool = False
    backend: str | None = None
    target: str | None = None
    shard: str | None = None

    @property
    def must_run(self) -> MustRun:
        if self.every_row:
            return "any target"
        return "each target" if self.backend or self.target else "each row"


@dataclass(frozen=True, slots=True)
class Plan:
    jobs: list[JobSpec]
    unreadable: list[RunResult]
    """An error for each row that cannot be read. With --all, such a row does not stop the others."""

    def in_order(self, results: list[RunResult]) -> list[RunResult]:
        """Return the results in the order of the plan, however the jobs ended."""
        places = {(job.row_name, job.target_name): place for place, job in enumerate(self.jobs)}
        return sorted(results, key=lambda result: places.get((result.row, result.target or ""), -1))


def plan(workspace: Workspace, selection: Selection, options: RunOptions, require: Sequence[str] = ()) -> Plan:
    """Return the selected jobs. `require` names the backends on which some of them must be able to run."""
    if selection.every_row == bool(selection.rows):
        raise BadInput("name the rows to run, or pass --all, but not both.")
    if selection.backend and selection.target:
        raise BadInput("pass --backend or --target, not both.")
    whole = (_every_row if selection.every_row else _named_rows)(workspace, selection, options)
    _check_requirable(require, whole.jobs)
    jobs = whole.jobs if selection.shard is None else _shard(whole.jobs, selection.shard)
    return Plan(_for_runtime(workspace, jobs, options.runtime) if options.runtime else jobs, whole.unreadable)


def _named_rows(workspace: Workspace, selection: Selection, options: RunOptions) -> Plan:
    jobs = []
    for name in dict.fromkeys(selection.rows):
        if named := selection.target or selection.backend:
            jobs.append(read_job(workspace, name, named, options))
        elif (row := read_row(workspace, name)).targets:
            jobs += [JobSpec(workspace, name, row, target, options) for target in row.targets]
        else:
            raise BadInput(f"{row_path(name)} has no targets. Add a [targets.NAME] table.")
    return Plan(jobs, [])


def _every_row(workspace: Workspace, selection: Selection, options: RunOptions) -> Plan:
    if selection.backend not in (None, *get_args(Backend)):
        raise unknown("backend", str(selection.backend), get_args(Backend))
    jobs, unreadable = [], []
    for name in row_names(workspace):
        try:
            row = read_row(workspace, name)
        except BadInput as error:
            unreadable.append(RunResult(name, None, reason=str(error), error=error))
        else:
            jobs += [JobSpec(workspace, name, row, target, options) for target in row.targets]
    if not selection.target:
        return Plan([job for job in jobs if selection.backend in (None, job.target.backend)], unreadable)
    if chosen := [job for job in jobs if job.target_name == selection.target]:
        return Plan(chosen, unreadable)
    raise unknown("target", selection.target, {job.target_name for job in jobs})


def _check_requirable(require: Sequence[str], jobs: list[JobSpec]) -> None:
    for backend in require:
        if backend not in get_args(Backend):
            raise unknown("backend", backend, get_args(Backend), "--require")
        if all(job.target.backend != backend for job in jobs):
            raise BadInput(f"--require {backend} cannot hold, since none of the chosen targets is on {backend}.")


def _shard(jobs: list[JobSpec], shard: str) -> list[JobSpec]:
    """Jobs are dealt out by backend, so that each part gets its share of what a machine can run."""
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", shard)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise BadInput(f"--shard takes I/N with I from 1 to N, such as 2/4, not '{shard}'.")
    dealt = sorted(jobs, key=lambda job: (job.target.backend, job.row_name, job.target_name))
    return dealt[int(match[1]) - 1 :: int(match[2])]


def _for_runtime(workspace: Workspace, jobs: list[JobSpec], name: str) -> list[JobSpec]:
    """An image serves one backend."""
    backend = named_runtime(workspace, name).backend
    if suited := [job for job in jobs if job.target.backend == backend]:
        return suited
    raise BadInput(f"the runtime '{name}' is for {backend}, and none of these targets is.")
