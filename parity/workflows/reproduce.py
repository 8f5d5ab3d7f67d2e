"""Running a finding again, and recording who did and what they saw."""

import dataclasses
import getpass
import socket
from typing import Literal

from parity.errors import CannotRun
from parity.ledger.receipts import seal
from parity.review.desk import WorkingEventLog
from parity.review.events import StoredEvent, write_event
from parity.review.findings import is_same
from parity.schema.codec import FORMAT, now
from parity.schema.review import Reproduction
from parity.workflows.measure import RunOptions
from parity.workflows.plan import task_for
from parity.workflows.run import RunResult, record, run_target
from parity.workspace.root import Workspace


def reproduce(workspace: Workspace, name: str, options: RunOptions) -> tuple[RunResult, Reproduction]:
    desk = WorkingEventLog(workspace)
    finding = desk.finding(name)
    task = task_for(workspace, finding.row, finding.target)
    if task.target.reported:
        raise CannotRun(
            f"{name} was reported by somebody else, and reading their dump again reproduces nothing. "
            "Add a target that runs the engine itself."
        )
    if first := desk.receipt(name, finding.first.receipt):
        cases = [case for case in first.receipt.judgement.cases if case in task.row.cases]
        repeat = max(options.repeat, first.receipt.tries)
        options = dataclasses.replace(options, cases=cases if first.receipt.partial else [], repeat=repeat)
    receipt = run_target(workspace, task, options)
    result = record(workspace, sealed := seal(receipt))
    if receipt.verdict == "not-run":
        raise CannotRun(
            f"the run of {task} gave no verdict, so it says nothing of {name}: `parity show {sealed.id[:12]}`."
        )
    outcome: Literal["same", "different", "passed"] = "passed"
    if receipt.verdict == "fail":
        outcome = "same" if is_same(finding, receipt) else "different"
    where = f"{socket.gethostname()} ({receipt.identity.platform})"
    event = Reproduction(name, sealed.id, _who(workspace), where, outcome, format=FORMAT, created=now())
    with workspace.locked():
        write_event(workspace, StoredEvent.of(name, event), [sealed])
    return result, event


def _who(workspace: Workspace) -> str:
    if email := workspace.git_user:
        return email
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "unknown"
