"""The messages between parity and a patched model's process: the job, and then one request for each batch."""

from pathlib import Path
from typing import Any, Self

from parity.engines.base import Job
from parity.kernels.harness.protocol import WorkerReply
from parity.schema.codec import Record, plain
from parity.schema.kernel_contract import Fault
from parity.schema.receipt import Identity, StoredOutput
from parity.schema.row import Pin
from parity.schema.target_table import parse_target
from parity.workspace.root import Workspace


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
