"""`--jobs N`: several jobs at once on this machine."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from parity.host.process import Child
from parity.host.python import python_command
from parity.workflows import runtime_job
from parity.workflows.measure import RunOptions
from parity.workflows.orders import collect, outbox, write_order
from parity.workflows.plan import JobSpec
from parity.workflows.run import Pending
from parity.workspace.root import Workspace

_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class _Job:
    task: JobSpec
    child: Child
    out: Path


def run_locally(workspace: Workspace, tasks: list[JobSpec], options: RunOptions, jobs: int) -> Iterator[Pending]:
    """Yield each task as it ends."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // jobs))
    waiting = list(tasks)
    running: list[_Job] = []
    with ExitStack() as cleanup:
        while waiting or running:
            while len(running) < jobs and (task := _next(waiting, running)):
                waiting.remove(task)
                out = cleanup.enter_context(outbox(workspace))
                order = write_order(workspace.root, task, options, out, bound=True)
                child = Child(python_command(runtime_job.__name__, order), workspace.root, {"OMP_NUM_THREADS": threads})
                cleanup.callback(child.stop)
                running.append(_Job(task, child, out))
            time.sleep(_POLL_SECONDS)
            for job in [job for job in running if job.child.wait(0) is not None]:
                running.remove(job)
                yield job.task, partial(collect, job.child, "the job", job.out)


def _next(waiting: list[JobSpec], running: list[_Job]) -> JobSpec | None:
    held = {claim for job in running for claim in _claims(job.task)}
    return next((task for task in waiting if held.isdisjoint(_claims(task))), None)


def _claims(task: JobSpec) -> set[str]:
    """What a job must have to itself. Sharing a GPU spoils timings, and sharing a server changes its batches."""
    target = task.target
    claims = {target.url} if target.url else set()
    return claims | {"gpu"} if target.backend != "cpu" and target.engine != "file" else claims
