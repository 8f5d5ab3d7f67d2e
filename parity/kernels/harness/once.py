"""The program that a sanitizer or a profiler watches: plain calls of one role, with no reference and no guard bands."""

import sys
from pathlib import Path

import msgspec
import torch

from parity.errors import ParityError
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import RoleFailed, load_kernel, role_errors
from parity.kernels.harness.protocol import FINISHED, RoleJob
from parity.kernels.harness.worker import open_device, open_task


def call_each(job: RoleJob, cases: list[str]) -> None:
    device, arch, _ = open_device(job.backend)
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
                if job.backend == "cuda":
                    torch.cuda.profiler.start()
                kernel(**arguments)
                if device.type == "cuda":
                    torch.cuda.synchronize()
                if job.backend == "cuda":
                    torch.cuda.profiler.stop()


def main() -> None:
    try:
        call_each(msgspec.json.decode(sys.argv[1], type=RoleJob), sys.argv[2:])
    except (RoleFailed, ParityError) as error:
        sys.exit(str(error))
    print(FINISHED, flush=True)
