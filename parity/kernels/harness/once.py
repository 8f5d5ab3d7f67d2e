"""The program that a sanitizer or a profiler watches: plain calls of one role, with no reference and no guard bands."""

import ctypes
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import torch

from parity.errors import ParityError
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import RoleFailed, load_kernel, role_errors
from parity.kernels.harness.protocol import FINISHED, RoleJob
from parity.kernels.harness.worker import open_device, open_task
from parity.store.host.sdk import roctx_library


def _nothing() -> None:
    pass


def paused_profiler(backend: str) -> tuple[Callable[[], object], Callable[[], object]]:
    """Return functions that resume and pause a profiler, so that its trace leaves out the making of the inputs."""
    if backend == "cuda":
        return torch.cuda.profiler.start, torch.cuda.profiler.stop  # ncu is told to start paused.
    if backend != "rocm" or not (library := roctx_library()):
        return _nothing, _nothing
    roctx, every_thread = ctypes.CDLL(str(library)), ctypes.c_uint64(0)
    roctx.roctxProfilerPause(every_thread)
    return partial(roctx.roctxProfilerResume, every_thread), partial(roctx.roctxProfilerPause, every_thread)


def call_each(job: RoleJob, cases: list[str]) -> None:
    device, arch, _ = open_device(job.backend)
    resume, pause = paused_profiler(job.backend)
    synchronize = torch.cuda.synchronize if device.type == "cuda" else _nothing
    LAUNCHES.watch(arch)
    task, file = open_task(job, device), Path(job.file)
    kernel = load_kernel(file, job.function, arch)
    for case in cases:
        first = task.inputs(case, "first")
        # The added checks steer addresses, as short lengths do. On the small cases they cost little.
        added = [inputs for _, inputs, _ in task.added(case, first)] if case in job.contract.small else []
        for inputs in (first, *added):
            arguments = task.arguments(case, inputs)
            with role_errors(file):
                synchronize()
                resume()
                kernel(**arguments)
                synchronize()
                pause()


def main() -> None:
    try:
        call_each(msgspec.json.decode(sys.argv[1], type=RoleJob), sys.argv[2:])
    except (RoleFailed, ParityError) as error:
        sys.exit(str(error))
    print(FINISHED, flush=True)
