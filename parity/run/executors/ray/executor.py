"""`--ray ADDRESS`: each job on a node with the right accelerator, and every receipt back here."""

import io
import logging
import os
import socket
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun, Lost, brief
from parity.run.executor import Executor, FinishedJob, executor_here
from parity.run.executors.ray import node
from parity.run.executors.worker import encode_request, new_answer_path, read_answer
from parity.store.host.console import step
from parity.store.records.receipt import Receipt
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_names, row_path
from parity.store.workspace.source import SourceTree

_POLL_SECONDS = 1
_TYPE = "accelerator_type:"
UNTYPED = "GPU on node "
"""With a node's ID, this stands for the type of a card that Ray has no name for."""
LIMIT = 256 << 20


class RayExecutor(Executor):
    is_local = False

    def __init__(self, argument: str = "") -> None:
        super().__init__(argument or "auto")
        self._without_device: set[str] = set()

    def run(self, job: JobSpec) -> Receipt:
        [receipt] = (finish() for _, finish in self.run_all([job]))
        return receipt

    def has_device(self, job: JobSpec) -> bool:
        return str(job) not in self._without_device

    def run_all(self, jobs: list[JobSpec]) -> Iterator[FinishedJob]:
        """A dump or a running server needs no node, so those are judged here."""
        if any(job.options.profile for job in jobs):
            raise BadInput("--ray cannot be combined with --profile.")
        if not jobs:
            return
        workspace, here = jobs[0].workspace, [job for job in jobs if job.target.dump or job.target.borrows_server]
        with connected(self.argument) as ray, _marker_file(workspace) as marker:
            submitted = _SubmittedJobs(ray, workspace, marker)
            for job in jobs:
                if job not in here and not submitted.submit(job):
                    self._without_device.add(str(job))
                    yield job, partial(_raise, CannotRun(f"no node of the cluster has a {job.target.backend} device."))
            yield from executor_here(jobs[0].options.runtime).run_all(here)
            with step("waiting for the Ray cluster"):
                yield from submitted.gather()


class _SubmittedJobs:
    def __init__(self, ray: Any, workspace: Workspace, marker: str) -> None:
        self._ray, self._workspace, self._marker = ray, workspace, marker
        self._sources = SourceTree(workspace)
        packed, self._prefix = bundle(workspace)
        self._bundle = ray.put(packed)
        self._running: dict[Any, tuple[JobSpec, str]] = {}
        """By Ray's reference to its result, each job and the type of accelerator that it waits for."""
        ray.cloudpickle.register_pickle_by_value(node)
        # A retry could turn a crash into a pass.
        self._work = ray.remote(max_retries=0, max_calls=1)(node.work)

    def submit(self, job: JobSpec) -> bool:
        """Send a job to the least busy type of accelerator that suits it. Return False if there is none."""
        if not (kinds := accelerators(self._ray.nodes(), job.target.backend)):
            return False
        queued = Counter(kind for _, kind in self._running.values())
        kind = min(sorted(kinds), key=lambda name: queued[name] / kinds[name])
        gpu = job.target.backend != "cpu"
        # A whole GPU each, so that no other job disturbs a timed kernel.
        needs = {"num_cpus": 0, "num_gpus": 1, **self._placement(kind)} if gpu else {"num_cpus": 1}
        folder = new_answer_path()
        request = encode_request(job, folder, root=Path())
        arguments = (str(self._workspace.root), self._marker, self._bundle, self._prefix, request, str(folder), gpu)
        self._running[self._work.options(**needs).remote(*arguments)] = job, kind
        return True

    def _placement(self, kind: str) -> dict[str, Any]:
        if not kind.startswith(UNTYPED):
            return {"accelerator_type": kind}
        on_node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
        return {"scheduling_strategy": on_node(kind.removeprefix(UNTYPED), soft=False)}

    def gather(self) -> Iterator[FinishedJob]:
        while self._running:
            done, waiting = self._ray.wait(list(self._running), timeout=_POLL_SECONDS)
            for reference in done:
                job, _ = self._running.pop(reference)
                yield job, partial(self._receipt, job, reference)
            # Ray would hold a job for ever once its last node has gone.
            nodes = self._ray.nodes()
            for reference in waiting:
                job, kind = self._running[reference]
                if kind not in accelerators(nodes, job.target.backend):
                    self._ray.cancel(reference, force=True)
                    del self._running[reference]
                    yield job, partial(_raise, Lost(f"lost: the last node with a {kind} has left the cluster."))

    def _receipt(self, job: JobSpec, reference: Any) -> Receipt:
        try:
            files, log, shared = self._ray.get(reference)
        except self._ray.exceptions.RayError as error:
            raise Lost(f"lost: its worker failed ({brief(getattr(error, 'cause', None) or error, 200)}).") from None
        receipt = read_answer(files, "the job ended", log)
        # A copy has no git history, but it was made from this tree.
        return receipt if shared else replace(receipt, source=self._sources.describe(job.target.sources))


def _raise(error: CannotRun) -> Receipt:
    raise error


@contextmanager
def _marker_file(workspace: Workspace) -> Iterator[str]:
    """A file that a node can see only if it shares this very folder, and not just a checkout at the same path."""
    path = workspace.state / f"fleet-{os.urandom(8).hex()}"
    path.touch()
    try:
        yield str(path.relative_to(workspace.root))
    finally:
        path.unlink(missing_ok=True)


def accelerators(nodes: list[dict[str, Any]], backend: str) -> Counter[str]:
    """How many devices of each type the live nodes have for a backend. Ray calls AMD's and NVIDIA's both "GPU".

    Ray names every NVIDIA card, but few of AMD's Radeon cards, so a GPU without a type counts as AMD's.
    """
    found: Counter[str] = Counter()
    for live in (each for each in nodes if each["Alive"]):
        resources = live["Resources"]
        kinds = [name.removeprefix(_TYPE) for name in resources if name.startswith(_TYPE)]
        if backend == "rocm" and not kinds:
            found[UNTYPED + live["NodeID"]] += int(resources.get("GPU", 0))
        if backend == "cpu":
            found["CPU"] += int(resources.get("CPU", 0))
        for kind in kinds:
            if not kind.startswith("Intel") and backend == ("rocm" if kind.startswith("AMD") else "cuda"):
                found[kind] += int(resources.get("GPU", 0))
    return +found


@contextmanager
def connected(address: str) -> Iterator[Any]:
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


def bundle(workspace: Workspace) -> tuple[bytes, str]:
    """Return a zip of the files that git does not ignore (empty if too large), and the workspace's folder in it."""
    if repository := workspace.repository:
        top, prefix = repository.top, repository.prefix
        names = repository.fields("ls-files", "-z", "--cached", "--others", "--exclude-standard")
    else:
        top, prefix = workspace.root, ""
        names = [*map(row_path, row_names(workspace)), *workspace.list("goldens"), *workspace.list("specs")]
    files = sorted({name for name in names if (top / name).is_file()})
    if sum((top / name).stat().st_size for name in files) > LIMIT:
        return b"", prefix
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False) as archive:
        for name in files:
            archive.write(top / name, name)
    return packed.getvalue(), prefix
