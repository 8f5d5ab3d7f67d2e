"""A role's process. It measures and reports; parity's own process gives the verdict."""

import atexit
import gc
import importlib.util
import os
import platform
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch

from parity.engines.gpu import find_gpu
from parity.errors import BadInput, CannotRun, DidNotStart
from parity.kernels.files import shown_path, source_hash
from parity.kernels.harness.checker import CaseChecker
from parity.kernels.harness.file_access import FILE_ACCESS, is_installed
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import Kernel, RoleFailed, load_kernel
from parity.kernels.harness.protocol import FINISH, LOAD, TIME, RoleJob, RoleReply
from parity.kernels.harness.task import KernelTask
from parity.store.host import machine, sdk
from parity.store.records.codec import Record
from parity.store.records.kernel_contract import Contract, Fault, Reading
from parity.store.records.kernel_report import CaseRun, Machine
from parity.store.records.row import Backend

_NEAR_MISS = 3


def open_device(backend: Backend) -> tuple[torch.device, str, Machine]:
    """Return the device, its architecture as Triton names it, and a description of all that a timing depends on."""
    runtime: dict[str, Any] = {"python": platform.python_version(), "torch": str(torch.__version__)}
    if importlib.util.find_spec("triton"):
        # ROCm's builds go by other distribution names, so the module is asked.
        runtime["triton"] = importlib.import_module("triton").__version__
    runtime["environment"] = machine.environment()
    if image := sdk.declared_image():
        runtime["image"] = image
    if backend == "cpu":
        return torch.device("cpu"), "cpu", Machine(machine.cpu_platform(), {"name": machine.cpu_name()}, runtime)
    gpu = find_gpu(backend)
    card = {"name": gpu.name, "processors": gpu.processors}
    if backend == "rocm" and (rocm := sdk.find_rocm()):
        runtime["rocm_tree"] = rocm.tree.name
    runtime[backend] = gpu.toolkit
    return torch.device(gpu.torch_name), gpu.arch, Machine(machine.slug(gpu.arch), card, runtime)


def open_task(job: RoleJob, device: torch.device) -> KernelTask:
    if device.type == "cpu" and importlib.util.find_spec("triton"):
        from parity.kernels.harness.interpreter import patch_interpreter
        from parity.kernels.harness.stand_in import MI355X, stand_in_for

        patch_interpreter()
        stand_in_for(MI355X, device)
    sys.dont_write_bytecode = True
    sys.path += [job.folder, str(Path(job.file).parent), job.root]
    FILE_ACCESS.watch(Path(job.root), Path(job.folder), Path(job.file))
    return KernelTask(Path(job.folder), job.contract, device, job.seed)


def check_case(job: RoleJob, task: KernelTask, case: str, kernel: Kernel) -> tuple[CaseChecker, CaseRun]:
    checker_on = partial(
        CaseChecker,
        case=case,
        kernel=kernel,
        file=Path(job.file),
        timed=task.device.type != "cpu" and case not in job.untimed,
        launches=job.launches,
        scaled=job.part != "baseline",
        preparations=getattr(kernel, "preparations", None) if job.part == "peer" else None,
    )
    checker = checker_on(task)
    if case not in job.untimed:
        return checker, checker.check(job.repeat)
    run = checker.check_values()
    # Where a task rounds on the way, as to FP8, a right kernel now and then meets a value that it rounds the other way.
    # The listed cases keep their inputs, but each drawn shape brings new ones. A fault of the shape shows on any.
    if case not in job.contract.listed and _only_just_missed(job.contract, run):
        others = [checker_on(task.reseeded(offset)).check_values() for offset in (1, 2)]
        if not any(other.refused or other.fatal or _misses(job.contract, other) for other in others):
            return checker, others[0]
    return checker, run


def _misses(contract: Contract, run: CaseRun) -> list[tuple[Reading, float]]:
    return [(miss, seen.gate(contract).limit) for seen in run.observations for miss in seen.fails(contract)]


def _only_just_missed(contract: Contract, run: CaseRun) -> bool:
    near = [isinstance(miss, float) and miss <= _NEAR_MISS * limit for miss, limit in _misses(contract, run)]
    return bool(near) and all(near) and not run.fatal


class Worker:
    _kernel: Kernel

    def __init__(self, job: RoleJob) -> None:
        self._job, self._file = job, Path(job.file)
        device, self._arch, self.machine = open_device(job.backend)
        LAUNCHES.watch(self._arch)
        self._task = open_task(job, device)
        self._checker: CaseChecker | None = None
        self._modules = set(sys.modules)
        self._trusted = self._harness_functions()
        self._started = False
        gc.freeze()  # Each later search for cycles would otherwise go through all of torch.

    def step(self, step: bytes) -> RoleReply:
        job = self._job
        if step == FINISH:
            now = self._harness_functions()
            replaced = [name for name, value in self._trusted.items() if now.get(name) is not value]
            fault = Fault("tampered", f"replaced {replaced[0]}, on which the checks rely") if replaced else None
            return RoleReply(fault=fault, imported=imported(job, self._modules))
        try:
            if step == LOAD:
                self._kernel = load_kernel(self._file, job.function, self._arch)
                return RoleReply()
            if step == TIME and self._checker:
                return RoleReply(case=self._checker.time())
            if self._checker and job.backend != "cpu":
                # A checker's graph and slots refer to each other, and hold gigabytes.
                self._checker = None
                gc.collect()
            self._checker, case = check_case(job, self._task, step.decode(), self._kernel)
        except RoleFailed as failure:
            return RoleReply(fault=failure.fault, unimplemented=failure.stub and not self._started)
        self._started = True
        return RoleReply(case=case, timeable=self._checker.timeable)

    def _harness_functions(self) -> dict[str, object]:
        """Return the functions that the checks rely on, by name, to find out later whether a role replaced one."""
        modules = [module for name, module in sys.modules.items() if name.startswith("parity.kernels.harness.")]
        classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
        owners: list[Any] = [
            *modules,
            self._task.reference,
            *(kind for kind in classes if kind.__module__.startswith("parity.")),
        ]
        found = {
            f"{owner.__name__}.{name}": value
            for owner in (*owners, torch.cuda.Event, torch.cuda.CUDAGraph)
            for name, value in vars(owner).items()
            if callable(value)
        }
        return found | {"torch.equal": torch.equal, "torch.stack": torch.stack, "synchronize": torch.cuda.synchronize}


def imported(job: RoleJob, before: set[str]) -> dict[str, str]:
    """Return the hashes of the user's own Python files that were loaded since the modules in `before`."""
    root, role, found = Path(job.root), Path(job.file), {}
    modules = (getattr(sys.modules[name], "__dict__", {}) for name in sys.modules.keys() - before)
    for file in sorted({Path(str(module.get("__file__"))) for module in modules} | FILE_ACCESS.executed):
        near = file.is_relative_to(root) or file.is_relative_to(role.parent)
        if near and not is_installed(file) and file != role and file.is_file():
            found[shown_path(root, file)] = source_hash(file.read_bytes())
    return found


def serve(answer: Callable[[bytes], Record], reply: Callable[..., Record]) -> NoReturn:
    """Answer each line with a line. `reply` makes the record that carries an error."""
    # Whatever a role prints or reads must not touch the conversation.
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    for line in requests:
        try:
            found = answer(line.strip())
            FILE_ACCESS.check()
        except BadInput as error:
            found = reply(bad_input=str(error))
        except CannotRun as error:
            found = reply(cannot_run=str(error), did_not_start=isinstance(error, DidNotStart))
        except torch.OutOfMemoryError:
            found = reply(cannot_run="the device has too little free memory for this case.")
        replies.write(msgspec.json.encode(found) + b"\n")
        replies.flush()
    # Libraries stop their helper processes here. Tearing torch down as well would only take time.
    atexit._run_exitfuncs()
    os._exit(0)


def main() -> NoReturn:
    worker: Worker | None = None

    def answer(line: bytes) -> RoleReply:
        nonlocal worker
        if worker:
            return worker.step(line)
        worker = Worker(msgspec.json.decode(line, type=RoleJob))
        return RoleReply(machine=worker.machine, pid=os.getpid())

    serve(answer, RoleReply)
