"""A run from the command to the receipt: plan, execute, judge, record.

`parity run` turns its arguments into jobs (see `plan`), chooses an executor, and calls `run_jobs`. The executor calls
`make_receipt` wherever the job is to run: here, in another process, in a container or on a Ray node.
"""

import time
from collections.abc import Callable, Iterator
from itertools import chain

from msgspec.structs import replace

from parity import __version__
from parity.errors import EXIT_STATUS, BadInput, CannotRun
from parity.host.console import step
from parity.host.machine import environment
from parity.review.actions.findings import approvals_for
from parity.review.log.working_log import WorkingEventLog
from parity.run.executor import Executor
from parity.run.record import RunPolicy, record
from parity.run.result import RunResult, mark_missing
from parity.run.resume import Resumption
from parity.schema.codec import FORMAT, now
from parity.schema.job import Measurement
from parity.schema.receipt import Receipt
from parity.workspace.items import inputs_of
from parity.workspace.job import JobSpec
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.row_kind import kind_of
from parity.workspace.source import SourceTree


def run_jobs(workspace: Workspace, jobs: list[JobSpec], executor: Executor, policy: RunPolicy) -> Iterator[RunResult]:
    """Run the jobs, and record each as soon as it ends, so that an interruption loses only what was still running."""
    # A pass closes a finding only under an approval that stood before the run began.
    log = WorkingEventLog(workspace)
    approvals = {str(job): approvals_for(log, job.row_name, job.target_name) for job in jobs}
    resumption = Resumption(jobs, resume=policy.resume, is_repeatable=executor.is_local and not policy.set_aside)
    for job, finish in chain(resumption.reused, executor.run_all(resumption.remaining)):
        try:
            receipt = finish()
            if not resumption.is_reused(job):
                receipt = replace(receipt, approvals=approvals[str(job)])
            result = record(workspace, receipt, policy, origin="here" if executor.is_local else "elsewhere")
        except (CannotRun, BadInput) as error:  # one target's trouble never stops the others
            result = RunResult.without_receipt(job, error)
        yield mark_missing(job, resumption.finish(job, result), policy.require, executor.has_device(job))


def make_receipt(job: JobSpec, measure: Callable[[JobSpec], Measurement] | None = None) -> Receipt:
    """Run and judge one job in this process, without recording it. `measure` replaces the row's own way."""
    target, measure = job.target, measure or kind_of(job.row).measure
    # What the verdict rests on is read first, so that an edit during the run leaves the receipt stale.
    items, sources = row_items(job.goldens_from or job.workspace, job.row_name, job.row), SourceTree(job.workspace)
    sources.describe(target.sources)
    started = time.perf_counter()
    with step(f"running {job}"):
        measured = measure(job)
    return Receipt(
        format=FORMAT,
        row=job.row_name,
        target=job.target_name,
        kind=job.row.kind,
        created=now(),
        command=job.options.command,
        parity=__version__,
        engine=target.engine,
        backend=target.backend,
        dtype=target.dtype,
        reported=target.reported_by,
        seconds=round(time.perf_counter() - started, 3),
        source=sources.describe_run(target.sources),
        environment=environment(),
        inputs=inputs_of(items, job.row_name, job.target_name, measured.identity.platform) | measured.new_inputs,
        verdict=measured.verdict,
        exit_status=EXIT_STATUS[measured.verdict],
        identity=measured.identity,
        judgement=measured.judgement,
        outputs=measured.outputs,
        labels=measured.labels,
        partial=measured.partial,
        tries=measured.tries,
        failed_tries=measured.failed_tries,
        kernel=measured.report,
        scores=measured.scores,
        uncommitted=measured.uncommitted,
    )
