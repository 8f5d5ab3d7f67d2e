"""The worker processes that run or compile kernels: their environment, requests to them, and their share of a GPU."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self, TypeVar

import msgspec

from parity.errors import BadInput, CannotRun, DidNotStart
from parity.kernels.harness.protocol import WorkerReply
from parity.store.host.files import user_cache
from parity.store.host.process import Child, ReplyTooLong, describe_exit
from parity.store.host.sdk import job_environment
from parity.store.records.codec import digest
from parity.store.records.kernel_contract import Fault

S = TypeVar("S", bound=WorkerReply)

_REPLY_BYTES = 64 << 20
_SELECTORS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")


def environment_for(backend: str, env: dict[str, str]) -> dict[str, str]:
    """Return the variables for a process that runs kernels. On the CPU, Triton interprets them."""
    return job_environment(backend) | env | {"TRITON_INTERPRET": "1" if backend == "cpu" else "0"}


def ask(child: Child, line: bytes, seconds: float, kind: type[S]) -> S | Fault:
    """Send a worker one request. Return its reply, or a Fault if it crashes or misses the deadline."""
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


class GpuLock:
    """A shared or exclusive lock on the GPU that this process would use. On the CPU it does nothing.

    Jobs that wait to be timed go first, since a stream of checks could otherwise keep them waiting forever.
    """

    def __init__(self, backend: str) -> None:
        self._files: dict[str, int] = {}
        if backend != "cpu":
            user_cache().mkdir(parents=True, exist_ok=True)
            # A job uses the first card that it sees.
            card = digest([os.environ.get(name, "0").partition(",")[0] for name in _SELECTORS])[:12]
            for name in ("card", "queue"):
                self._files[name] = os.open(user_cache() / f"gpu-{card}.{name}", os.O_CREAT | os.O_RDWR, 0o600)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            os.close(file)

    def share(self) -> None:
        """Wait until no job is being timed, and then hold the GPU together with other jobs."""
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_EX)
        self._lock("card", fcntl.LOCK_SH)
        self._lock("queue", fcntl.LOCK_UN)

    @contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the GPU exclusively, and share it again afterwards."""
        # Unlocking first keeps two jobs that both want the GPU from waiting for each other.
        self._lock("card", fcntl.LOCK_UN)
        self._lock("queue", fcntl.LOCK_SH)
        self._lock("card", fcntl.LOCK_EX)
        yield
        self._lock("queue", fcntl.LOCK_UN)
        self.share()

    def _lock(self, name: str, operation: int) -> None:
        if self._files:
            fcntl.flock(self._files[name], operation)
