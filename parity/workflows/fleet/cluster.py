"""`--ray ADDRESS`: each job on a node with the right accelerator, and every receipt back here."""

import logging
import os
import socket
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, Lost, NoDevice, brief
from parity.schema.receipt import Receipt
from parity.workflows.fleet import node
from parity.workflows.fleet.bundle import bundle
from parity.workflows.measure import RunOptions
from parity.workflows.orders import new_outbox, read_answer, write_order
from parity.workflows.plan import JobSpec
from parity.workflows.run import Pending, run_target
from parity.workspace.root import Workspace
from parity.workspace.source import SourceTree

_TYPE = "accelerator_type:"
_POLL_SECONDS = 1


def run_on_ray(workspace: Workspace, tasks: list[JobSpec], options: RunOptions, address: str) -> Iterator[Pending]:
    """Yield each task as it ends. A dump or a running server needs no node, so those are judged here."""
    here = [task for task in tasks if task.target.engine == "file" or task.target.borrows_server]
    with _connected(address) as ray, _token(workspace) as token:
        fleet = _Fleet(ray, workspace, options, token)
        for task in tasks:
            if task not in here and not fleet.send(task):
                yield task, partial(_refuse, NoDevice(f"no node of the cluster has a {task.target.backend} device."))
        for task in here:
            yield task, partial(run_target, workspace, task, options)
        yield from fleet.gather()


def accelerators(nodes: list[dict[str, Any]], backend: str) -> Counter[str]:
    """How many devices of each type the live nodes have for a backend. Ray calls AMD's and NVIDIA's both "GPU"."""
    found: Counter[str] = Counter()
    for resources in (each["Resources"] for each in nodes if each["Alive"]):
        if backend == "cpu":
            found["CPU"] += int(resources.get("CPU", 0))
        for kind in (name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE)):
            if not kind.startswith("Intel") and backend == ("rocm" if kind.startswith("AMD") else "cuda"):
                found[kind] += int(resources.get("GPU", 0))
    return +found


class _Fleet:
    def __init__(self, ray: Any, workspace: Workspace, options: RunOptions, token: str) -> None:
        self._ray, self._workspace, self._options, self._token = ray, workspace, options, token
        self._sources = SourceTree(workspace)
        packed, self._prefix = bundle(workspace)
        self._bundle = ray.put(packed)
        self._sent: dict[Any, tuple[JobSpec, str]] = {}
        ray.cloudpickle.register_pickle_by_value(node)
        # A retry could turn a crash into a pass.
        self._work = ray.remote(max_retries=0, max_calls=1)(node.work)

    def send(self, task: JobSpec) -> bool:
        if not (kinds := accelerators(self._ray.nodes(), task.target.backend)):
            return False
        queued = Counter(kind for _, kind in self._sent.values())
        kind = min(sorted(kinds), key=lambda name: queued[name] / kinds[name])
        gpu = task.target.backend != "cpu"
        # A whole GPU each, so that no other job disturbs a timed kernel.
        needs = {"num_cpus": 0, "num_gpus": 1, "accelerator_type": kind} if gpu else {"num_cpus": 1}
        out = new_outbox()
        order = write_order(Path(), task, self._options, out, bound=True)
        arguments = (str(self._workspace.root), self._token, self._bundle, self._prefix, order, str(out), gpu)
        self._sent[self._work.options(**needs).remote(*arguments)] = task, kind
        return True

    def gather(self) -> Iterator[Pending]:
        while self._sent:
            done, waiting = self._ray.wait(list(self._sent), timeout=_POLL_SECONDS)
            for reference in done:
                task, _ = self._sent.pop(reference)
                yield task, partial(self._receipt, task, reference)
            # Ray would hold a job for ever once its last node has gone.
            nodes = self._ray.nodes()
            for reference in waiting:
                task, kind = self._sent[reference]
                if kind not in accelerators(nodes, task.target.backend):
                    self._ray.cancel(reference, force=True)
                    del self._sent[reference]
                    yield task, partial(_refuse, Lost(f"lost: the last node with a {kind} has left the cluster."))

    def _receipt(self, task: JobSpec, reference: Any) -> Receipt:
        try:
            files, log, shared = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            raise Lost(f"lost: its worker failed ({brief(getattr(error, 'cause', None) or error, 200)}).") from None
        receipt = read_answer(files, "the job ended", log)
        # A copy has no git history, but it was made from this tree.
        return receipt if shared else replace(receipt, source=self._sources.describe(task.target.sources))


def _refuse(error: CannotRun) -> Receipt:
    raise error


@contextmanager
def _token(workspace: Workspace) -> Iterator[str]:
    """A file that a node can see only if it shares this very folder, and not just a checkout at the same path."""
    path = workspace.state / f"fleet-{os.urandom(8).hex()}"
    path.touch()
    try:
        yield str(path.relative_to(workspace.root))
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        import ray
    except ImportError:
        raise CannotRun("--ray needs Ray. Install parity's extra `fleet`, or use --jobs N.") from None
    _check_reachable(address)
    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise CannotRun(f"cannot join the Ray cluster at {address} ({brief(error)}).") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Ray retries a dead address for many minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if not parts.hostname or not parts.port:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=5).close()
    except ValueError:
        raise BadInput(f"'{address}' is not a Ray address. Give HOST:PORT, ray://HOST:PORT or auto.") from None
    except OSError as error:
        raise CannotRun(f"no Ray cluster answers at {address} ({error.strerror or 'timed out'}).") from None
