"""One `parity run` from start to end: where its tasks run, and what becomes of each receipt."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path

from parity.errors import FAILED, OK, BadInput
from parity.ledger import receipts
from parity.review.desk import Desk
from parity.schema.receipt import Receipt
from parity.workflows.baseline import Baseline, baseline, resolve_ref
from parity.workflows.build import build
from parity.workflows.measure import Options
from parity.workflows.plan import Selection, Task, plan
from parity.workflows.run import Pending, Result, Summary, attempt, export, record, run_target, under_approvals
from parity.workflows.runtime_binding import tasks_for_runtime
from parity.workflows.runtime_job import dry_run
from parity.workflows.runtime_resume import Resumption
from parity.workspace.root import Workspace

BISECT_SKIP = 125


@dataclass(frozen=True, slots=True)
class Manner:
    findings: bool = True
    allow_known: bool = False
    against: str | None = None
    bisect: bool = False
    export: Path | None = None
    jobs: int = 1
    ray: str | None = None


class Session:
    def __init__(self, workspace: Workspace, selection: Selection, options: Options, manner: Manner) -> None:
        if sum([manner.jobs > 1, bool(manner.ray), bool(manner.against or manner.bisect)]) > 1:
            raise BadInput("choose one of --jobs, --ray, and --against or --bisect.")
        if (manner.against and options.runtime) or (manner.ray and options.profile):
            raise BadInput("--against cannot be combined with --runtime, nor --ray with --profile.")
        if manner.against:
            resolve_ref(workspace, manner.against)
        self._workspace, self._selection, self._options, self._manner = workspace, selection, options, manner
        planned = plan(workspace, selection)
        self._plan = replace(planned, tasks=tasks_for_runtime(workspace, planned.tasks, options.runtime))
        self._results: list[Result] = []
        self.baselines: dict[Result, Baseline] = {}

    def commands(self) -> list[tuple[Task, list[str]]]:
        return [(task, dry_run(self._workspace, task, self._options)) for task in self._plan.tasks]

    def results(self) -> Iterator[Result]:
        """Each is recorded as soon as it ends, so an interruption loses only what was still running."""
        for row, reason in self._plan.unreadable.items():
            self._results.append(Result(row, None, reason=reason, bad_input=True))
            yield self._results[-1]
        unknown = bool(self._manner.ray or self._manner.bisect)
        jobs = Resumption(self._workspace, self._plan.tasks, self._options, unknown=unknown)
        for task, receipt in chain(jobs.reused, self._dispatch(jobs.remaining)):
            self._results.append(result := jobs.finish(task, attempt(task, partial(self._record, receipt))))
            if self._manner.export:
                export(result, self._manner.export)
            if (ref := self._manner.against) and result.sealed:
                self.baselines[result] = baseline(self._workspace, ref, task, self._options, result.sealed.receipt)
            yield result

    def _dispatch(self, tasks: list[Task]) -> Iterator[Pending]:
        if not self._manner.ray and self._manner.jobs == 1:
            return ((task, partial(self._run_here, task)) for task in tasks)
        from parity.workflows.fleet.cluster import run_on_ray
        from parity.workflows.fleet.local import run_locally

        desk, arguments = Desk(self._workspace), (self._workspace, tasks, self._options)
        address = self._manner.ray
        jobs = run_on_ray(*arguments, address) if address else run_locally(*arguments, self._manner.jobs)
        return ((task, partial(under_approvals, desk, task, receipt)) for task, receipt in jobs)

    def _run_here(self, task: Task) -> Receipt:
        if self._manner.bisect:
            build(self._workspace, task.target)
        return run_target(self._workspace, task, self._options)

    def _record(self, receipt: Callable[[], Receipt]) -> Result:
        if not (self._manner.bisect or self._options.kernel.is_trial):
            return record(self._workspace, receipt(), findings=self._manner.findings)
        # A kernel on trial, or a commit that bisection passes through, bears on no status and no finding.
        receipts.store(self._workspace, sealed := receipts.seal(receipt()), aside=True)
        return Result(sealed.receipt.row, sealed.receipt.target, sealed)

    def summary(self) -> Summary:
        """In the order of the plan, however the jobs ended."""
        places = {(task.row_name, task.target_name): place for place, task in enumerate(self._plan.tasks)}
        ordered = sorted(self._results, key=lambda result: places.get((result.row, result.target or ""), -1))
        return Summary.of(self._workspace, ordered)

    def exit_status(self, summary: Summary) -> int:
        if self._manner.bisect:
            verdicts = {result.verdict for result in summary.results}
            return FAILED if "fail" in verdicts else OK if verdicts == {"pass"} else BISECT_SKIP
        return summary.exit_status(
            each_must_run=self._selection.names_targets,
            each_row_must_run=not self._selection.every_row,
            # A trial answers for itself, whatever findings its row has.
            allow_known=self._manner.allow_known or self._options.kernel.is_trial,
        )
