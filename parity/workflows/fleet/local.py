"""`--jobs N`: several jobs at once on this machine."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from parity.host.process import Child
from parity.schema.receipt import Receipt
from parity.workflows.fleet.job import order_for, read_reply
from parity.workflows.measure import Options
from parity.workflows.plan import Task
from parity.workflows.run import Pending
from parity.workspace.root import Workspace

_REPLY_BYTES = 1 << 30


def run_locally(workspace: Workspace, tasks: list[Task], options: Options, jobs: int) -> Iterator[Pending]:
    """Yield each task as it ends."""
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, (os.cpu_count() or 1) // jobs))
    waiting, running = list(tasks), dict[Future[Receipt], tuple[Task, Child]]()
    with ThreadPoolExecutor(jobs) as pool:
        try:
            while waiting or running:
                while len(running) < jobs and (task := _next(waiting, [each for each, _ in running.values()])):
                    waiting.remove(task)
                    argv = [sys.executable, "-P", "-m", "parity", "job"]
                    child = Child(argv, workspace.root, {"OMP_NUM_THREADS": threads}, talks=True)
                    running[pool.submit(_ask, child, order_for(task, options))] = task, child
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    task, child = running.pop(future)
                    child.stop()
                    yield task, future.result
        finally:
            for _, child in running.values():
                child.stop()


def _next(waiting: list[Task], running: list[Task]) -> Task | None:
    held = {claim for task in running for claim in _claims(task)}
    return next((task for task in waiting if held.isdisjoint(_claims(task))), None)


def _claims(task: Task) -> set[str]:
    """What a job must have to itself. Sharing a GPU spoils timings, and sharing a server changes its batches."""
    target = task.target
    claims = {target.url} if target.url else set()
    return claims | {"gpu"} if target.backend != "cpu" and target.engine != "file" else claims


def _ask(child: Child, order: bytes) -> Receipt:
    line = child.exchange(order, float("inf"), _REPLY_BYTES)
    if line is None:
        child.wait(1)
    return read_reply(line, child.tail())
