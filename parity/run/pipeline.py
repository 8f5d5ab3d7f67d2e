"""A run from the command to the receipt: plan, execute, judge, record.

`parity run` turns its arguments into jobs (see `plan`), chooses an executor, and calls `run_jobs`. The executor calls
`make_receipt` wherever the job is to run: here, in another process, in a container or on a Ray node.
"""

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

from msgspec.structs import replace

from parity import __version__
from parity.engines.code import code_of_this_process
from parity.errors import EXIT_STATUS, BadInput, CannotRun
from parity.review.actions.findings import approvals_for
from parity.review.log.working_log import WorkingEventLog
from parity.run.executor import Executor
from parity.run.record import RunPolicy, record
from parity.run.result import RunResult, mark_missing
from parity.run.resume import Resumption
from parity.store.host.console import note, step
from parity.store.host.machine import environment, has_device
from parity.store.ledger import receipts
from parity.store.ledger.index import Ledger
from parity.store.records.codec import FORMAT, now
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement
from parity.store.records.receipt import NOT_STARTED_HERE, Identity, Receipt
from parity.store.workspace.items import inputs_of
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.source import SourceTree


def run_jobs(workspace: Workspace, jobs: list[JobSpec], executor: Executor, policy: RunPolicy) -> Iterator[RunResult]:
    """Run the jobs, and record each as soon as it ends, so that an interruption loses only what was still running."""
    # A pass closes a finding only under an approval that stood before the run began.
    log = WorkingEventLog(workspace)
    approvals = {str(job): approvals_for(log, job.row_name, job.target_name) for job in jobs}
    resumption = Resumption(jobs, resume=policy.resume, is_repeatable=executor.is_local and not policy.set_aside)

    def recorded(job: JobSpec, finish: Callable[[], Receipt], *, is_reused: bool = False) -> RunResult:
        try:
            receipt = finish() if is_reused else replace(finish(), approvals=approvals[str(job)])
            return record(workspace, receipt, policy, origin="here" if executor.is_local else "elsewhere")
        except (CannotRun, BadInput) as error:  # one target's trouble never stops the others
            if isinstance(error, CannotRun) and executor.is_local and not policy.set_aside:
                _withdraw_pass(job, str(error))
            return RunResult.without_receipt(job, error)

    def concluded(job: JobSpec, result: RunResult) -> RunResult:
        return mark_missing(job, resumption.finish(job, result), policy.require, executor.has_device(job))

    unconfirmed = []
    for job, finish in chain(resumption.reused, executor.run_all(resumption.remaining)):
        result = recorded(job, finish, is_reused=resumption.is_reused(job))
        if result.outcome.passes_wanted:
            unconfirmed.append((job, result))
        else:
            yield concluded(job, result)
    for job, result in unconfirmed:
        note(f"{job} passed, which may be luck. Closing its finding takes {result.outcome.passes_wanted} more passes")
        again = job.with_options(repeat=result.outcome.tries_per_pass)
        while result.outcome.passes_wanted:
            result = recorded(job, partial(executor.run, again))
        yield concluded(job, result)


def _withdraw_pass(job: JobSpec, reason: str) -> None:
    """Record that an engine which last passed on this machine can no longer run here."""
    if not kind_of(job.row).withdraws_pass(job):
        return
    workspace = job.workspace
    last = Ledger(workspace).latest().get((job.row_name, job.target_name))
    if last and last.verdict == "pass" and receipts.origin(workspace, last.id) == "here":
        passed = receipts.find(workspace, last.id).receipt.judgement
        nothing = Measurement(Identity(last.platform), Judgement(passed.gate, passed.against, [], inconclusive=reason))
        with suppress(BadInput):  # its `sources` are gone, which makes the pass stale by itself
            receipts.store(workspace, receipts.to_stored(make_receipt(job, lambda _: nothing)))


def make_receipt(job: JobSpec, measure: Callable[[JobSpec], Measurement] | None = None) -> Receipt:
    """Run and judge one job in this process, without recording it. `measure` replaces the row's own way."""
    target, measure = job.target, measure or kind_of(job.row).measure
    # What the verdict rests on is read first, so that an edit during the run leaves the receipt stale.
    items, sources = row_items(job.goldens_from or job.workspace, job.row_name, job.row), SourceTree(job.workspace)
    source = sources.describe(target.sources)
    runs_in_this_process = not (target.program or target.url or target.dump)
    code = code_of_this_process(job.workspace) if runs_in_this_process else {}
    started = time.perf_counter()
    with step(f"running {job}"):
        measured = measure(job)
    identity = replace(measured.identity, code=code | measured.identity.code)
    if target.borrows_server:
        identity = replace(identity, unidentified=NOT_STARTED_HERE)
    if measured.verdict == "pass" and (doubt := _why_dump_is_old(job, sources) or _why_not_on_device(job, identity)):
        judgement = replace(measured.judgement, inconclusive=doubt, would_catch=[])
        measured = dataclasses.replace(measured, judgement=judgement)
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
        reported=target.reported,
        seconds=round(time.perf_counter() - started, 3),
        source=source,
        environment=environment(),
        inputs=inputs_of(items, job.row_name, job.target_name, measured.identity.platform) | measured.new_inputs,
        verdict=measured.verdict,
        exit_status=EXIT_STATUS[measured.verdict],
        identity=identity,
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


def _why_dump_is_old(job: JobSpec, sources: SourceTree) -> str | None:
    """A dump says nothing of sources that changed after it was written, unless a build keeps it up to date."""
    target = job.target
    if not target.dump or target.build:
        return None
    newer = sources.code_newer_than(job.engine_workspace.root / target.dump, target.sources)
    advice = "Have the engine write it again, or give the target a `build` command that does."
    return f"{newer[0]} has changed since {target.dump} was written. {advice}" if newer else None


def _why_not_on_device(job: JobSpec, ran: Identity) -> str | None:
    """A program that names no device cannot have used one that this machine lacks."""
    backend = job.target.backend
    if job.target.program and not (ran.unidentified or "type" in ran.device or has_device(backend)):
        return f"this machine has no {backend} device, so the engine computed on something else."
    return None
