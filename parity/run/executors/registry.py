"""Finding an executor by name. To add one, subclass `Executor` in a module of its own and name it here."""

from pkgutil import resolve_name

from parity.errors import unknown
from parity.run.executor import Executor

EXECUTORS = {
    "local": "parity.run.executors.local:LocalExecutor",
    "process": "parity.run.executors.process:ProcessExecutor",
    "container": "parity.run.executors.container:ContainerExecutor",
    "ray": "parity.run.executors.ray.executor:RayExecutor",
}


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
