"""Running a failure again: here, to record who saw it, or in a clean checkout of another commit, to date it."""

import dataclasses
import getpass
import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.symptoms import is_same_failure
from parity.run.build import build
from parity.run.executor import Executor
from parity.run.pipeline import make_receipt, run_jobs
from parity.run.record import RunPolicy
from parity.run.result import RunResult
from parity.store.host.console import note
from parity.store.ledger import receipts
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import FORMAT, now
from parity.store.records.job import RunOptions
from parity.store.records.receipt import Receipt
from parity.store.records.review import Reproduction, StoredEvent
from parity.store.workspace.goldens import oracle_path
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job

Conclusion = Literal["predates", "differs", "introduced", "fixed", "passes", "unknown"]


def reproduce(
    workspace: Workspace, name: str, options: RunOptions, executor: Executor
) -> tuple[RunResult, Reproduction]:
    log = WorkingEventLog(workspace)
    finding = log.finding(name)
    job = read_job(workspace, finding.row, finding.target)
    if job.target.reported:
        raise CannotRun(
            f"{name} was reported by somebody else, and reading their dump again reproduces nothing. "
            "Add a target that runs the engine itself."
        )
    if first := log.receipt(name, finding.first.receipt):
        cases = [case for case in first.receipt.judgement.cases if case in job.row.cases]
        repeat = max(options.repeat, first.receipt.tries)
        options = dataclasses.replace(
            options, cases=cases if first.receipt.scope == "some-cases" else [], repeat=repeat
        )
    [result] = run_jobs(workspace, [dataclasses.replace(job, options=options)], executor, RunPolicy())
    if (stored := result.stored) is None:
        raise result.error or CannotRun(result.reason)
    receipt = stored.receipt
    if receipt.verdict == "not-run":
        raise CannotRun(
            f"the run of {job} gave no verdict, so it says nothing of {name}: `parity show {stored.id[:12]}`."
        )
    outcome: Literal["same", "different", "passed"] = "passed"
    if receipt.verdict == "fail":
        outcome = "same" if is_same_failure(finding, receipt) else "different"
    where = f"{socket.gethostname()} ({receipt.identity.platform})"
    event = Reproduction(name, stored.id, _who(workspace), where, outcome, format=FORMAT, created=now())
    with workspace.locked():
        write_event(workspace, StoredEvent.of(name, event), [stored])
    return result, event


def _who(workspace: Workspace) -> str:
    if email := workspace.git_user:
        return email
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"


@dataclass(frozen=True, slots=True)
class EarlierRun:
    ref: str
    commit: str
    conclusion: Conclusion
    stored: StoredReceipt | None = None
    reason: str | None = None


def resolve_ref(workspace: Workspace, ref: str) -> str:
    if not (commit := workspace.need_repository("--against").commit(ref)):
        raise BadInput(f"unknown commit '{ref}'. Fetch it, or name one that this clone has.")
    return commit


def run_against(job: JobSpec, ref: str, current: Receipt) -> EarlierRun:
    """Run the job at `ref`. Its receipt bears on no status, since it says nothing of the tree as it is now."""
    commit, repository = resolve_ref(job.workspace, ref), job.workspace.need_repository("--against")
    note(f"running {job} at {ref}")
    try:
        with repository.worktree(commit) as top:
            (top / repository.prefix).mkdir(parents=True, exist_ok=True)
            earlier_job = _job_in(Workspace(top / repository.prefix), job)
            build(earlier_job.workspace, earlier_job.target)
            earlier = make_receipt(earlier_job)
    except (BadInput, CannotRun) as error:
        return EarlierRun(ref, commit, "unknown", reason=str(error))
    stored = receipts.to_stored(earlier)
    receipts.store(job.workspace, stored, aside=True)
    return EarlierRun(ref, commit, _conclusion(earlier, current), stored)


def _job_in(old: Workspace, job: JobSpec) -> JobSpec:
    """Return the job with that commit's own row and goldens or, where the commit lacks the target, with today's."""
    try:
        then = read_job(old, job.row_name, job.target_name, job.options)
    except BadInput:
        if not job.workspace.has(oracle_path(job.row_name)):
            raise
        then = dataclasses.replace(job, workspace=old, goldens_from=job.workspace)
    if then.target.borrows_server:
        raise CannotRun("the server at its `url` is not that commit's. Give the target a `serve` command.")
    pin = then.row.model
    if pin.path and not job.options.weights and not all((old.root / pin.path / name).exists() for name in pin.files):
        then = then.with_options(weights=job.workspace.root / Path(pin.path).expanduser())
    target = then.target
    if target.program:
        target = target.with_program(_moved(target.program, job.workspace, old))
    if command := target.build or job.target.build:
        target = replace(target, build=_moved(command, job.workspace, old))
    return dataclasses.replace(then, row=replace(then.row, targets=then.row.targets | {job.target_name: target}))


def _moved(argv: list[str], workspace: Workspace, old: Workspace) -> list[str]:
    """An absolute path into the repository must lead to the old commit's file, where it has one."""
    here, there = (each.need_repository("--against").top for each in (workspace, old))

    def moved(argument: str) -> str:
        path = Path(argument)
        if path.is_relative_to(here) and (there / path.relative_to(here)).exists():
            return str(there / path.relative_to(here))
        return argument

    return [moved(argument) for argument in argv]


def _conclusion(earlier: Receipt, current: Receipt) -> Conclusion:
    if "not-run" in (earlier.verdict, current.verdict):
        return "unknown"
    if current.verdict == "pass":
        return "passes" if earlier.verdict == "pass" else "fixed"
    if earlier.verdict == "pass":
        return "introduced"
    return "predates" if is_same_failure(earlier, current) else "differs"
