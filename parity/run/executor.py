"""The one interface to every place where a job can run. A new executor is a module in `executors` and a line here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import ClassVar

from parity.errors import unknown
from parity.store.host import machine
from parity.store.records.receipt import Receipt
from parity.store.workspace.job import JobSpec

FinishedJob = tuple[JobSpec, Callable[[], Receipt]]
"""A job, and a call that returns its receipt or raises the reason why it has none."""
EXECUTORS = {
    "local": "parity.run.executors.local:LocalExecutor",
    "process": "parity.run.executors.process:ProcessExecutor",
    "container": "parity.run.executors.container:ContainerExecutor",
    "ray": "parity.run.executors.ray.executor:RayExecutor",
}


class Executor(ABC):
    is_local: ClassVar[bool] = True
    """Whether jobs run with this machine's devices, programs and libraries."""

    def __init__(self, argument: str = "") -> None:
        """`argument` is what follows the colon in `--executor NAME:ARGUMENT`."""
        self.argument = argument

    @abstractmethod
    def run(self, job: JobSpec) -> Receipt:
        """Return the job's receipt, or raise CannotRun or BadInput."""

    def run_all(self, jobs: list[JobSpec]) -> Iterator[FinishedJob]:
        """Yield each job as it ends. By default they run one after another."""
        return ((job, partial(self.run, job)) for job in jobs)

    def has_device(self, job: JobSpec) -> bool:
        """Return whether the job's device is present where this executor would run it."""
        return machine.has_device(job.target.backend)


def executor_named(text: str) -> Executor:
    """Return the executor that `NAME` or `NAME:ARGUMENT` asks for, such as `process:4`."""
    name, _, argument = text.partition(":")
    if name not in EXECUTORS:
        raise unknown("executor", name, EXECUTORS)
    executor: Executor = resolve_name(EXECUTORS[name])(argument)
    return executor


def executor_here(runtime: str | None) -> Executor:
    """Return the executor for one job at a time on this machine: in the named image, or else in this process."""
    return executor_named("container" if runtime else "local")
