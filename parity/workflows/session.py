"""One `parity run` from start to end: where its tasks run, and what becomes of each receipt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import get_args

from parity.errors import FAILED, OK, BadInput, DidNotStart, NoDevice, unknown
from parity.ledger import receipts
from parity.review.desk import WorkingEventLog
from parity.schema.receipt import Receipt
from parity.schema.row import Backend
from parity.workflows.baseline import Baseline, baseline, resolve_ref
from parity.workflows.build import build
from parity.workflows.measure import RunOptions
from parity.workflows.plan import JobSpec, Selection, plan
from parity.workflows.run import (
    Pending,
    RunResult,
    RunSummary,
    attempt,
    export,
    mark_missing,
    record,
    run_target,
    under_approvals,
)
from parity.workflows.runtime_binding import tasks_for_runtime
from parity.workflows.runtime_job import dry_run
from parity.workflows.runtime_resume import Resumption
from parity.workspace.root import Workspace

BISECT_SKIP = 125


@dataclass(frozen=True, slots=True)
class RunPolicy:
    findings: bool = True
    allow_known: bool = False
    against: str | None = None
    bisect: bool = False
    export: Path | None = None
    jobs: int = 1
    ray: str | None = None
    require: list[str] = field(default_factory=list)
    """The backends on which every target must really run."""


class Session:
    def __init__(self, workspace: Workspace, selection: Selection, options: RunOptions, manner: RunPolicy) -> None:
        if sum([manner.jobs > 1, bool(manner.ray), bool(manner.against or manner.bisect)]) > 1:
            raise BadInput("choose one of --jobs, --ray, and --against or --bisect.")
        if (manner.against and options.runtime) or (manner.ray and options.profile):
            raise BadInput("--against cannot be combined with --runtime, nor --ray with --profile.")
        if manner.against:
            resolve_ref(workspace, manner.against)
        self._workspace, self._selection, self._options, self._manner = workspace, selection, options, manner
        planned = plan(workspace, selection)
        self._plan = replace(planned, tasks=tasks_for_runtime(workspace, planned.tasks, options.runtime))
        _check_requirable(manner.require, selection, self._plan.tasks)
        self.names_targets = selection.names_targets
        self._builds: dict[str, DidNotStart | None] = {}
        self._results: list[RunResult] = []
        self.baselines: dict[RunResult, Baseline] = {}

    def commands(self) -> list[tuple[JobSpec, list[str]]]:
        return [(task, dry_run(self._workspace, task, self._options)) for task in self._plan.tasks]

    def results(self) -> Iterator[RunResult]:
        """Each is recorded as soon as it ends, so an interruption loses only what was still running."""
        for row, reason in self._plan.unreadable.items():
            self._results.append(RunResult(row, None, reason=reason, error=BadInput(reason)))
            yield self._results[-1]
        unknown = bool(self._manner.ray or self._manner.bisect)
        jobs = Resumption(self._workspace, self._plan.tasks, self._options, unknown=unknown)
        for task, receipt in chain(jobs.reused, self._dispatch(jobs.remaining)):
            result = self._marked(task, jobs.finish(task, attempt(task, partial(self._record, receipt))))
            if self._manner.export:
                result = export(self._workspace, result, self._manner.export)
            self._results.append(result)
            if (ref := self._manner.against) and result.sealed:
                self.baselines[result] = baseline(self._workspace, ref, task, self._options, result.sealed.receipt)
            yield result

    def _marked(self, task: JobSpec, result: RunResult) -> RunResult:
        if self._options.cases and task.target.cases and not {*self._options.cases} & {*task.target.cases}:
            return result
        on_cluster = not isinstance(result.error, NoDevice) if self._manner.ray else None
        return mark_missing(task, result, self._manner.require, on_cluster)

    def _dispatch(self, tasks: list[JobSpec]) -> Iterator[Pending]:
        if not self._manner.ray and self._manner.jobs == 1:
            return ((task, partial(self._run_here, task)) for task in tasks)
        from parity.workflows.fleet.cluster import run_on_ray
        from parity.workflows.fleet.local import run_locally

        desk = WorkingEventLog(self._workspace)
        if self._manner.ray:
            jobs = run_on_ray(self._workspace, tasks, self._options, self._manner.ray)
        else:
            # A build must not replace a program that another job is running, so all of them come first.
            unbuilt = [task for task in tasks if self._build(task)]
            built = [task for task in tasks if task not in unbuilt]
            jobs = chain(
                ((task, partial(self._run_here, task)) for task in unbuilt),
                run_locally(self._workspace, built, self._after_building, self._manner.jobs),
            )
        return ((task, partial(under_approvals, desk, task, receipt)) for task, receipt in jobs)

    def _run_here(self, task: JobSpec) -> Receipt:
        if error := self._build(task):
            raise error
        return run_target(self._workspace, task, self._after_building)

    def _build(self, task: JobSpec) -> DidNotStart | None:
        """Run each distinct `build` command once, and return how it failed. A job in an image builds there."""
        if (key := repr((task.target.build, task.target.env))) not in self._builds and not self._options.runtime:
            try:
                build(self._workspace, task.target)
                self._builds[key] = None
            except DidNotStart as error:
                self._builds[key] = error
        return self._builds.get(key)

    @property
    def _after_building(self) -> RunOptions:
        return replace(self._options, build=bool(self._options.runtime))

    def _record(self, receipt: Callable[[], Receipt]) -> RunResult:
        if not (self._manner.bisect or self._options.kernel.is_trial):
            origin: receipts.Origin = "elsewhere" if self._manner.ray else "here"
            return record(self._workspace, receipt(), findings=self._manner.findings, origin=origin)
        # A kernel on trial, or a commit that bisection passes through, bears on no status and no finding.
        receipts.store(self._workspace, sealed := receipts.seal(receipt()), aside=True)
        return RunResult(sealed.receipt.row, sealed.receipt.target, sealed)

    def summary(self) -> RunSummary:
        """In the order of the plan, however the jobs ended."""
        places = {(task.row_name, task.target_name): place for place, task in enumerate(self._plan.tasks)}
        ordered = sorted(self._results, key=lambda result: places.get((result.row, result.target or ""), -1))
        return RunSummary.of(self._workspace, ordered, allow_known=self._manner.allow_known)

    def exit_status(self, summary: RunSummary) -> int:
        if self._manner.bisect:
            verdicts = {result.verdict for result in summary.results}
            return FAILED if "fail" in verdicts else OK if verdicts == {"pass"} else BISECT_SKIP
        return summary.exit_status(
            each_must_run=self._selection.names_targets,
            each_row_must_run=not self._selection.every_row,
            # A trial answers for itself, whatever findings its row has.
            alone=self._options.kernel.is_trial,
        )


def _check_requirable(backends: list[str], selection: Selection, tasks: list[JobSpec]) -> None:
    for backend in backends:
        if backend not in get_args(Backend):
            raise unknown("backend", backend, get_args(Backend), "--require")
        if (selection.backend or selection.target) and tasks and all(task.target.backend != backend for task in tasks):
            raise BadInput(f"--require {backend} cannot hold, since none of the chosen targets is on {backend}.")
