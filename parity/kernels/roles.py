"""Running one role in a fresh process, with a deadline for each step."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
from msgspec.structs import replace

from parity.errors import CannotRun, DidNotStart
from parity.kernels.harness.protocol import FINISH, LOAD, TIME, RoleJob, RoleReply
from parity.kernels.workers import GpuLock, ask, environment_for
from parity.store.host.console import progress, step
from parity.store.host.descendants import SUBREAPER, descendants, kill_and_reap, still_running
from parity.store.host.machine import DEVICE_NODES, cpu_platform, has_device
from parity.store.host.process import Child
from parity.store.host.python import python_command
from parity.store.records.kernel_contract import Fault
from parity.store.records.kernel_report import CaseRun, Machine, RoleRun

_STARTUP_SECONDS = 300.0
_EXIT_SECONDS = 1.0
_NO_TORCH = re.compile("No module named 'torch'|cannot open shared object file")

CaseListener = Callable[[Machine, str, CaseRun], None]
"""Is told of each case as it ends."""


class StoppedEarly(Exception):
    """A role could not go on. `run` holds the cases that it had finished, which may have failed."""

    def __init__(self, cause: CannotRun, machine: Machine, run: RoleRun) -> None:
        super().__init__(str(cause))
        self.cause, self.machine, self.run = cause, machine, run


@contextmanager
def started_early(job: RoleJob, env: dict[str, str]) -> Iterator[Child | None]:
    """On a GPU, let a role's process load torch while another role runs. It opens the device only in `run_role`."""
    child = _start(job, env) if job.backend != "cpu" and has_device(job.backend) else None
    try:
        yield child
    finally:
        if child:
            child.stop()


def _start(job: RoleJob, env: dict[str, str]) -> Child:
    command = python_command("parity.kernels.harness.worker")
    return Child(command, Path(job.root), environment_for(job.backend, env), talks=True)


def run_role(
    job: RoleJob,
    cases: Sequence[str],
    seconds: float,
    env: dict[str, str],
    on_case: CaseListener = lambda *_: None,
    process: Child | None = None,
) -> tuple[Machine, RoleRun]:
    """Check one role on each case, and on a GPU time it. Loading the role, and each case, may take `seconds`."""
    if not has_device(job.backend):  # torch would take seconds to find this out
        raise CannotRun(f"no {job.backend} device: {DEVICE_NODES[job.backend]} does not exist.")
    child = process or _start(job, env)
    greeting = RoleReply()
    runs: dict[str, CaseRun] = {}
    with step(f"running {Path(job.file).name}"), SUBREAPER, GpuLock(job.backend) as gpu_lock:
        try:
            greeting = _ask(child, msgspec.json.encode(job), _STARTUP_SECONDS)
            if greeting.machine is None:
                return _startup_failure(job, greeting.fault or Fault("crash", "did not say where it runs"))
            gpu_lock.share()
            loaded = _ask(child, LOAD, seconds)
            if loaded.fault:
                run = RoleRun(implemented=False) if loaded.unimplemented else RoleRun(faults=[loaded.fault])
                return greeting.machine, run
            for case in progress(cases, f"{Path(job.folder).name}, {Path(job.file).name}"):
                result = _run_case(child, gpu_lock, case, seconds)
                if result is None:
                    return greeting.machine, RoleRun(implemented=False)
                runs[case] = result
                on_case(greeting.machine, case, result)
                if result.fatal:
                    return greeting.machine, RoleRun(runs)
            return greeting.machine, _finish(child, greeting.pid, runs, seconds)
        except CannotRun as error:
            if greeting.machine is None:
                raise
            raise StoppedEarly(error, greeting.machine, RoleRun(runs, cannot_run=str(error))) from None
        finally:
            strays = descendants(greeting.pid) if greeting.pid else set()
            child.stop()
            kill_and_reap(strays)


def _startup_failure(job: RoleJob, fault: Fault) -> tuple[Machine, RoleRun]:
    """Return a failed run for a process that died before it named its device."""
    if _NO_TORCH.search(fault.message):
        raise DidNotStart(f"the kernel harness cannot load torch: it {fault.message}")
    machine = Machine(cpu_platform() if job.backend == "cpu" else job.backend, {"name": "an unknown device"}, {})
    return machine, RoleRun(faults=[Fault(fault.code, f"while opening the device and the task, it {fault.message}")])


def _run_case(child: Child, gpu_lock: GpuLock, case: str, seconds: float) -> CaseRun | None:
    """Check a case, and time it if it is right. Return None if the role turns out not to be implemented."""
    gpu_lock.share()  # This lets in any job that is waiting to be timed.
    reply = _ask(child, case.encode(), seconds)
    if reply.unimplemented:
        return None
    checked = reply.case.observations if reply.case else []
    if reply.timeable:
        with gpu_lock.alone():
            reply = _ask(child, TIME, seconds)
    return reply.case or CaseRun(checked, fatal=reply.fault)


def _finish(child: Child, pid: int, runs: dict[str, CaseRun], seconds: float) -> RoleRun:
    reply = _ask(child, FINISH, seconds)
    run = RoleRun(runs, [reply.fault] if reply.fault else [], imported=reply.imported)
    children = descendants(pid)
    child.close_and_wait(min(seconds, 30))
    deadline = time.monotonic() + _EXIT_SECONDS
    while (left := still_running(children)) and time.monotonic() < deadline:
        time.sleep(0.05)
    kill_and_reap(left)
    if left:
        return replace(run, faults=[*run.faults, Fault("children", f"left {len(left)} of its processes running")])
    return run


def _ask(child: Child, line: bytes, seconds: float) -> RoleReply:
    reply = ask(child, line, seconds, RoleReply)
    return RoleReply(fault=reply) if isinstance(reply, Fault) else reply
