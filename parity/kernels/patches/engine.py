"""The transformers engine for a target that has a `patch`.

The model runs in a process of its own. A patch may replace a library's functions, which must not reach the reference or
another target, and a faulty kernel may hang or leave the device unusable.
"""

from pathlib import Path
from typing import Any, Self

import msgspec
from msgspec.structs import replace

from parity.engines.base import Engine, Job, with_log
from parity.engines.gpu import find_gpu
from parity.errors import DidNotStart, EngineFailure
from parity.kernels.harness.protocol import WorkerReply
from parity.kernels.patches.proof import Patch
from parity.kernels.workers import ask, environment_for
from parity.reference.hf.engine import TransformersSettings
from parity.store.host.console import step
from parity.store.host.process import Child
from parity.store.host.python import python_command
from parity.store.records.codec import Record, plain
from parity.store.records.kernel_contract import Fault
from parity.store.records.receipt import Identity, StoredOutput
from parity.store.records.row import Pin
from parity.store.records.target_table import parse_target
from parity.store.records.trace import Output, Request
from parity.store.workspace.pins import resolve
from parity.store.workspace.root import Workspace


class PatchJob(Record):
    """An engine's `Job`, in a form that can be sent."""

    root: str
    pin: Pin
    target: dict[str, Any]
    eos_ids: list[int]
    weights: str | None
    top_k: int

    @classmethod
    def of(cls, job: Job) -> Self:
        weights = str(job.weights.resolve()) if job.weights else None
        return cls(str(job.workspace.root), job.pin, plain(job.target), job.eos_ids, weights, job.top_k)

    def job(self) -> Job:
        workspace, target = Workspace(Path(self.root)), parse_target(self.target, "the target")
        weights = Path(self.weights) if self.weights else None
        return Job(workspace, self.pin, target, eos_ids=self.eos_ids, weights=weights, top_k=self.top_k)


class PatchReply(WorkerReply):
    identity: Identity | None = None
    outputs: list[StoredOutput] = []
    fault: Fault | None = None


class PatchedSettings(TransformersSettings):
    patch: str = ""
    kernel_row: str | None = None


class PatchedEngine(Engine):
    settings_type = PatchedSettings
    steers = True

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._child: Child | None = None
        self._identity = Identity(job.target.platform or job.target.backend)

    def start(self) -> None:
        job = self.job
        Patch.of(job.workspace, job.target).check_files()
        if job.target.backend != "cpu":
            find_gpu(job.target.backend)
        resolve(job.workspace, job.pin, job.weights)  # A download shows its progress here, and has no deadline.
        self._start_process()

    def _start_process(self) -> None:
        env = environment_for(self.job.target.backend, {})
        self._child = Child(python_command("parity.kernels.patches.worker"), self.job.workspace.root, env, talks=True)
        try:
            with step("loading and patching the model"):
                self._ask(PatchJob.of(self.job))
        except EngineFailure as failure:
            if failure.code in ("crash", "timeout"):
                raise DidNotStart(str(failure)) from None
            raise

    def stop(self) -> None:
        if self._child:
            self._child.close_and_wait(5)  # A profiler writes its trace as the process ends.
            self._child.stop()
            self._child = None

    def decode(self, requests: list[Request]) -> list[Output]:
        if not self._child:
            self._start_process()
        return [Output.restored(each) for each in self._ask(requests).outputs]

    def _ask(self, message: object) -> PatchReply:
        assert self._child
        reply = ask(self._child, msgspec.json.encode(message), self.job.target.timeout, PatchReply)
        if isinstance(reply, Fault):
            reply = PatchReply(fault=replace(reply, message=f"the patched model's process {reply.message}"))
        self._identity = reply.identity or self._identity
        if reply.fault:
            # The device may be unusable now, so the next batch starts another process.
            self._child.stop()
            log, self._child = "" if reply.identity else self._child.tail(), None
            raise EngineFailure(reply.fault.code, with_log(reply.fault.message, log))
        return reply

    def identity(self) -> Identity:
        return self._identity
