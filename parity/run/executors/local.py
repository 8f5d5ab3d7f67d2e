"""Running a job in this process, or in a child where a profiler or another ROCm tree needs a fresh one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec.structs import replace

from parity.errors import BadInput
from parity.run.build import Builds
from parity.run.executor import Executor
from parity.run.executors.profiling import recording
from parity.run.executors.worker import run_in_child
from parity.run.pipeline import make_receipt
from parity.store.host import sdk
from parity.store.records.receipt import Receipt
from parity.store.workspace.images import pinned_image, with_image
from parity.store.workspace.job import JobSpec
from parity.store.workspace.row_kind import kind_of


class LocalExecutor(Executor):
    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._builds = Builds()

    def run(self, job: JobSpec) -> Receipt:
        if job.options.runtime:
            raise BadInput("the executor 'local' runs in no image. Leave out --executor or --runtime.")
        pinned, image, job = pinned_image(job), sdk.declared_image(), self._builds.built(job)
        receipt = _profiled(job) if job.options.profile else _unprofiled(job)
        return with_image(receipt, pinned, image, "declared")


def _profiled(job: JobSpec) -> Receipt:
    starts_own_processes, job = kind_of(job.row).starts_own_processes, job.with_options(profile=False)
    with recording(job) as trace:
        if starts_own_processes:
            receipt = make_receipt(job.with_options(profiler=trace.command))
        else:
            receipt = run_in_child(job, sdk.job_environment(job.target.backend), wrapper=trace.command)
        return replace(receipt, labels=[*receipt.labels, trace.keep()])


def _unprofiled(job: JobSpec) -> Receipt:
    if job.target.backend == "cpu" or kind_of(job.row).starts_own_processes:
        return make_receipt(job)
    env = sdk.job_environment(job.target.backend)
    # The loader reads its search path only as a process starts.
    if any(env[name] != os.environ.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD") if name in env):
        return run_in_child(job, env)
    with _variables(env):
        return _with_rocm_tree(job, make_receipt(job))


def _with_rocm_tree(job: JobSpec, receipt: Receipt) -> Receipt:
    target = job.target
    if target.backend != "rocm" or target.server_url or target.dump or not (rocm := sdk.find_rocm()):
        return receipt
    runtime = receipt.identity.runtime | {"rocm_tree": rocm.tree.name}
    return replace(receipt, identity=replace(receipt.identity, runtime=runtime))


@contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)
