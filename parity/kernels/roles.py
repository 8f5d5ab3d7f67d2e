"""Running one role in a fresh process, with a deadline for each step."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace

import parity
from parity.errors import BadInput, CannotRun
from parity.host.console import note, progress
from parity.host.files import user_cache
from parity.host.process import Child, Flood, describe_exit
from parity.kernels.harness.protocol import FINISH, LOAD, Job, Reply
from parity.schema.codec import digest
from parity.schema.kernel import CaseRun, Fault, Machine, RoleRun

# The process must load this very parity, whose harness was hashed, whatever its folder or PYTHONPATH holds.
_START = (
    "import sys; sys.path.insert(0, sys.argv[1]); import parity; del sys.path[0]; "
    "from parity.kernels.harness.worker import main; main()"
)
_STARTUP_SECONDS = 300.0
_REPLY_BYTES = 64 << 20
_EXIT_SECONDS = 1.0


def run_role(
    job: Job, cases: Sequence[str], seconds: float, env: dict[str, str] | None = None
) -> tuple[Machine, RoleRun]:
    """Loading the role, and each case, may take `seconds`."""
    env = (env or {}) | {"TRITON_INTERPRET": "1" if job.backend == "cpu" else "0"}
    child = Child([sys.executable, "-P", "-c", _START, str(Path(parity.__file__).parents[1])], Path(job.root), env, talks=True)
    hello = Reply()
    try:
        hello = _ask(child, msgspec.json.encode(job), _STARTUP_SECONDS)
        if hello.machine is None:
            raise CannotRun(f"the kernel harness did not start: it {hello.fault and hello.fault.message}")
        with _alone_on(job.backend, hello.machine):
            return hello.machine, _converse(child, hello.pid, job, cases, seconds)
    finally:
        strays = _family(hello.pid)
        child.stop()
        _kill(strays)


def _converse(child: Child, pid: int, job: Job, cases: Sequence[str], seconds: float) -> RoleRun:
    runs: dict[str, CaseRun] = {}
    reply = _ask(child, LOAD, seconds)
    if reply.fault:
        return RoleRun(implemented=False) if reply.unimplemented else RoleRun(faults=[reply.fault])
    for case in progress(cases, f"{Path(job.folder).name}, {Path(job.file).name}"):
        reply = _ask(child, case.encode(), seconds)
        if reply.unimplemented:
            return RoleRun(implemented=False)
        runs[case] = reply.case or CaseRun([], fatal=reply.fault)
        if runs[case].fatal:
            return RoleRun(runs)
    reply = _ask(child, FINISH, seconds)
    run = RoleRun(runs, [reply.fault] if reply.fault else [], imported=reply.imported)
    children = _family(pid)
    child.hang_up(min(seconds, 30))
    deadline = time.monotonic() + _EXIT_SECONDS
    while (left := children & _processes().keys()) and time.monotonic() < deadline:
        time.sleep(0.05)
    _kill(left)
    if left:
        return replace(run, faults=[*run.faults, Fault("children", f"left {len(left)} of its processes running")])
    return run


def _ask(child: Child, line: bytes, seconds: float) -> Reply:
    try:
        answer = child.exchange(line, seconds, _REPLY_BYTES)
        if answer is None:
            status = child.wait(5)
            ended = "closed its pipes" if status is None else describe_exit(status)
            last = child.tail().rpartition("\n")[2][-300:]
            return Reply(fault=Fault("crash", f"{ended}{f' after saying: {last}' if last else ''}"))
        reply = msgspec.json.decode(answer, type=Reply)
    except TimeoutError:
        return Reply(fault=Fault("timeout", f"did not finish within {seconds:g} s"))
    except (Flood, msgspec.DecodeError):
        return Reply(fault=Fault("crash", "wrote into the harness's pipe"))
    if reply.bad_input:
        raise BadInput(reply.bad_input)
    if reply.cannot_run:
        raise CannotRun(reply.cannot_run)
    return reply


@contextmanager
def _alone_on(backend: str, machine: Machine) -> Iterator[None]:
    """One user's runs take turns on a card, since each would spoil the other's timings."""
    if backend == "cpu":
        yield
        return
    from filelock import FileLock, Timeout

    cards = {name: value for name, value in machine.runtime["environment"].items() if name.endswith("VISIBLE_DEVICES")}
    user_cache().mkdir(parents=True, exist_ok=True)
    lock = FileLock(user_cache() / f"gpu-{digest(cards)[:12]}.lock")
    try:
        lock.acquire(timeout=30)
    except Timeout:
        note("waiting for another parity run to finish with the GPU")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _processes() -> dict[int, tuple[int, int]]:
    """The parent and the session of every process that is still running."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            state, parent, _, session = (path / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                found[int(path.name)] = int(parent), int(session)
    return found


def _family(pid: int) -> set[int]:
    """What a role's process started, including those that have left its process group."""
    processes = _processes() if pid else {}
    family = {other for other, (_, session) in processes.items() if session == pid}
    while more := {other for other, (parent, _) in processes.items() if parent in family} - family:
        family |= more
    return family - {pid}


def _kill(pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)
    for pid in pids:
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
