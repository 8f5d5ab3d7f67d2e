"""Running one role in a fresh process, with a deadline for each step."""

import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, DidNotStart
from parity.host.console import progress
from parity.host.descendants import SUBREAPER, descendants, kill_and_reap, still_running
from parity.host.machine import cpu_platform
from parity.host.process import Child, ReplyTooLong, describe_exit
from parity.host.python import python_command
from parity.host.sdk import job_environment
from parity.kernels.card import Card, expect_card
from parity.kernels.harness.protocol import FINISH, LOAD, TIME, RoleJob, RoleReply, WorkerReply
from parity.schema.kernel import CaseRun, Fault, Machine, RoleRun

S = TypeVar("S", bound=WorkerReply)

_STARTUP_SECONDS = 300.0
_REPLY_BYTES = 64 << 20
_EXIT_SECONDS = 1.0
_NO_TORCH = re.compile("No module named 'torch'|cannot open shared object file")


class StoppedEarly(Exception):
    """A role could not go on. `run` holds the cases that it had finished, which may have failed."""

    def __init__(self, cause: CannotRun, machine: Machine, run: RoleRun) -> None:
        super().__init__(str(cause))
        self.cause, self.machine, self.run = cause, machine, run


def environment_for(backend: str, env: dict[str, str]) -> dict[str, str]:
    return job_environment(backend) | env | {"TRITON_INTERPRET": "1" if backend == "cpu" else "0"}


def run_role(job: RoleJob, cases: Sequence[str], seconds: float, env: dict[str, str]) -> tuple[Machine, RoleRun]:
    """Loading the role, and each case, may take `seconds`."""
    expect_card(job.backend)
    command = python_command("parity.kernels.harness.worker")
    child = Child(command, Path(job.root), environment_for(job.backend, env), talks=True)
    hello = RoleReply()
    runs: dict[str, CaseRun] = {}
    with SUBREAPER, Card(job.backend) as card:
        try:
            hello = _ask(child, msgspec.json.encode(job), _STARTUP_SECONDS)
            if hello.machine is None:
                return _died_starting(job, hello.fault or Fault("crash", "did not say where it runs"))
            card.share()
            return hello.machine, _run_cases(child, hello.pid, card, job, cases, seconds, runs)
        except CannotRun as error:
            if hello.machine is None:
                raise
            raise StoppedEarly(error, hello.machine, RoleRun(runs, cannot_run=str(error))) from None
        finally:
            strays = descendants(hello.pid) if hello.pid else set()
            child.stop()
            kill_and_reap(strays)


def _died_starting(job: RoleJob, fault: Fault) -> tuple[Machine, RoleRun]:
    """A process that started and died has failed, although it never named its device."""
    if _NO_TORCH.search(fault.message):
        raise DidNotStart(f"the kernel harness cannot load torch: it {fault.message}")
    machine = Machine(cpu_platform() if job.backend == "cpu" else job.backend, {"name": "an unknown device"}, {})
    return machine, RoleRun(faults=[Fault(fault.code, f"while opening the device and the task, it {fault.message}")])


def _run_cases(
    child: Child, pid: int, card: Card, job: RoleJob, cases: Sequence[str], seconds: float, runs: dict[str, CaseRun]
) -> RoleRun:
    """Each case is put in `runs` as it ends, so that the caller has it even if a later one cannot run."""
    reply = _ask(child, LOAD, seconds)
    if reply.fault:
        return RoleRun(implemented=False) if reply.unimplemented else RoleRun(faults=[reply.fault])
    for case in progress(cases, f"{Path(job.folder).name}, {Path(job.file).name}"):
        reply = _ask(child, case.encode(), seconds)
        if reply.unimplemented:
            return RoleRun(implemented=False)
        checked = reply.case.observations if reply.case else []
        if reply.timeable:
            with card.alone():
                reply = _ask(child, TIME, seconds)
        runs[case] = reply.case or CaseRun(checked, fatal=reply.fault)
        if runs[case].fatal:
            return RoleRun(runs)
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


def ask(child: Child, line: bytes, seconds: float, kind: type[S]) -> S | Fault:
    try:
        answer = child.exchange(line, seconds, _REPLY_BYTES)
        if answer is None:
            status = child.wait(5)
            ended = "closed its pipes" if status is None else describe_exit(status)
            last = child.tail().rpartition("\n")[2][-300:]
            return Fault("crash", f"{ended}{f' after saying: {last}' if last else ''}")
        reply = msgspec.json.decode(answer, type=kind)
    except TimeoutError:
        return Fault("timeout", f"did not finish within {seconds:g} s")
    except (ReplyTooLong, msgspec.DecodeError):
        return Fault("crash", "wrote into the harness's pipe")
    if reply.bad_input:
        raise BadInput(reply.bad_input)
    if reply.cannot_run:
        raise (DidNotStart if reply.did_not_start else CannotRun)(reply.cannot_run)
    return reply
