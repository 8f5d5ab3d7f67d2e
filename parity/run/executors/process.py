"""`--jobs N`: several jobs at once on this machine, each in a process of its own."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from parity.errors import BadInput, DidNotStart
from parity.run.build import Builds
from parity.run.executor import Executor, FinishedJob
from parity.run.executors.worker import answer_folder, run_in_child, wait_for_answer, worker_command
from parity.store.host.console import step
from parity.store.host.process import Child
from parity.store.records.receipt import Receipt
from parity.store.workspace.job import JobSpec

_POLL_SECONDS = 0.05


class ProcessExecutor(Executor):
    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        if argument and not (argument.isdecimal() and int(argument)):
            raise BadInput(f"the executor 'process' takes a number of jobs, such as process:4, not '{argument}'.")
        cores = os.cpu_count() or 1
        self._most_at_once, self._builds = int(argument or cores), Builds()
        self._env = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // self._most_at_once))}

    def run(self, job: JobSpec) -> Receipt:
        return run_in_child(self._builds.built(job), self._env)

    def run_all(self, jobs: list[JobSpec]) -> Iterator[FinishedJob]:
        # A build must not replace a program that another job is running, so all of them come first.
        waiting = []
        for job in jobs:
            try:
                waiting.append(self._builds.built(job))
            except DidNotStart:
                yield job, partial(self.run, job)
        running: dict[JobSpec, tuple[Child, Path]] = {}
        with ExitStack() as cleanup, step("starting the jobs") as current:
            while waiting or running:
                while len(running) < self._most_at_once and (ready := _next_job(waiting, list(running))):
                    waiting.remove(ready)
                    folder = cleanup.enter_context(answer_folder(ready.workspace))
                    running[ready] = Child(worker_command(ready, folder), ready.workspace.root, self._env), folder
                    cleanup.callback(running[ready][0].stop)
                current.label = f"running {', '.join(map(str, running))}"
                time.sleep(_POLL_SECONDS)
                for job in [job for job, (child, _) in running.items() if child.wait(0) is not None]:
                    child, folder = running.pop(job)
                    yield job, partial(wait_for_answer, child, "the job", folder)


def _next_job(waiting: list[JobSpec], running: list[JobSpec]) -> JobSpec | None:
    held = {resource for job in running for resource in _exclusive_resources(job)}
    return next((job for job in waiting if held.isdisjoint(_exclusive_resources(job))), None)


def _exclusive_resources(job: JobSpec) -> set[str]:
    """Sharing a GPU spoils timings, and sharing a server changes its batches."""
    target = job.target
    resources = {target.url} if target.url else set()
    return resources | {"gpu"} if target.backend != "cpu" and not target.dump else resources
