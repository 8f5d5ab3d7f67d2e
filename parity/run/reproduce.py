"""Running a finding again, and recording who did and what they saw."""

import dataclasses
import getpass
import socket
from typing import Literal

from parity.errors import CannotRun
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.symptoms import is_same_failure
from parity.run.executor import Executor
from parity.run.pipeline import run_jobs
from parity.run.record import RunPolicy
from parity.run.result import RunResult
from parity.store.records.codec import FORMAT, now
from parity.store.records.job import RunOptions
from parity.store.records.review import Reproduction, StoredEvent
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job


def reproduce(
    workspace: Workspace, name: str, options: RunOptions, executor: Executor
) -> tuple[RunResult, Reproduction]:
    log = WorkingEventLog(workspace)
    finding = log.finding(name)
    job = read_job(workspace, finding.row, finding.target)
    if job.target.reported_by:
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
