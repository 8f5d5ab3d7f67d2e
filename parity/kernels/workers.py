"""The environment of the worker processes that run or compile kernels, and requests to them."""

from typing import TypeVar

import msgspec

from parity.errors import BadInput, CannotRun, DidNotStart
from parity.host.process import Child, ReplyTooLong, describe_exit
from parity.host.sdk import job_environment
from parity.kernels.harness.protocol import WorkerReply
from parity.schema.kernel_contract import Fault

S = TypeVar("S", bound=WorkerReply)

_REPLY_BYTES = 64 << 20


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
