"""The reference with a quantized target's weights, and with every constant from the pin."""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from parity.errors import BadInput
from parity.reference.cache import cached
from parity.reference.hf.loading import opened
from parity.reference.hf.quantized import plain_weights
from parity.reference.model import Reference
from parity.store.host.files import user_cache
from parity.store.host.scratch import large_scratch
from parity.store.records.judgement import Problem
from parity.store.records.quantization import UNFAITHFUL, TensorLoss
from parity.store.records.row import Backend, Pin
from parity.store.workspace.cache import stamp_of
from parity.store.workspace.job import JobSpec
from parity.store.workspace.pins import Weights, resolve
from parity.store.workspace.quantized import files_have_changed, locate, shard_names
from parity.store.workspace.root import Workspace

if TYPE_CHECKING:
    from parity.reference.quantization.dequantize import TensorStorage

_LARGE_MODEL = 2e9
"""With more parameters, the weights are held in float16, which loses far less than 8-bit activations do."""


class WrongFiles(Exception):
    """The quantized files are not the golden's, or no faithful copy of the pin, so no engine is run."""

    def __init__(self, problems: list[Problem], hashes: dict[str, str]) -> None:
        self.problems, self.hashes = problems, hashes


class DequantizedReference(Reference):
    """Loads a plain copy of the quantized weights, which lies in a temporary folder until the reference stops."""

    def __init__(self, job: JobSpec, backend: Backend = "cpu") -> None:
        super().__init__(job.workspace, job.row.model, job.options.weights, backend)
        self._spec, self._folders = job, ExitStack()
        self.storage: dict[str, TensorStorage] = {}

    def files_to_load(self) -> Weights:
        if files_have_changed(self._spec):
            raise BadInput(f"{self._spec.target.quantized} has changed since its golden was made.")
        self._dequantize()
        return Weights({path.name: path for path in self._copy.folder.iterdir()}, {})

    def stop(self) -> None:
        super().stop()
        self._folders.close()
        self.storage = {}

    def compare_with_pin(self) -> tuple[list[Problem], list[TensorLoss]]:
        """Return how the quantized files are no faithful copy of the pin, and what each tensor has lost."""
        from parity.reference.quantization.fidelity import compare_tensors

        self._dequantize()
        problems = self.quantized.differences(self._original)
        fidelity = compare_tensors(self.quantized, self.storage, self._copy, self._original)
        problems += fidelity.problems
        self.quantized.refuse_if_in_doubt(self._original, [each.message for each in problems])
        return [Problem(UNFAITHFUL + each.code, each.message) for each in problems], fidelity.losses

    def _dequantize(self) -> None:
        import torch

        from parity.reference.quantization.checkpoint import Checkpoint
        from parity.reference.quantization.dequantize import write_dequantized
        from parity.reference.quantization.registry import open_quantized

        if self.storage:
            return
        job, pin = self._spec, self._spec.row.model
        self._original = original = Checkpoint(self._linked(pin), trust_remote_code=pin.trust_remote_code)
        self._copy = Checkpoint(self._folders.enter_context(large_scratch()), trust_remote_code=pin.trust_remote_code)
        is_large = sum(math.prod(original.shape(name)) for name in original.files) > _LARGE_MODEL
        dtype = torch.float16 if is_large and job.target.dtype != "float32" else torch.float32
        self.quantized = open_quantized(locate(job.engine_workspace, job.target.quantized or ""))
        try:
            self.storage = write_dequantized(self.quantized, original, self._copy.folder, dtype)
        except OSError as error:
            raise BadInput(f"cannot write the dequantized weights to {user_cache()}: {error.strerror}.") from None

    def _linked(self, pin: Pin) -> Path:
        """Return a folder of links to the pinned files, so that nothing that lies beside them is read."""
        weights = resolve(self._spec.workspace, pin, self._spec.options.weights)
        if mismatch := weights.mismatch(pin):
            raise BadInput(mismatch)
        plain = self._folders.enter_context(plain_weights(weights, pin.trust_remote_code))
        return self._folders.enter_context(opened(plain, pin.trust_remote_code)).folder


def reference_for(job: JobSpec, backend: Backend = "cpu") -> Reference:
    """Return the reference that a job's target is held to, not yet started."""
    if job.target.quantized:
        return DequantizedReference(job, backend)
    return Reference(job.workspace, job.row.model, job.options.weights, backend)


def refuse_unreadable(workspace: Workspace, pin: Pin, quantized: str) -> None:
    """Refuse quantized weights that cannot be read or matched with the pin's, as far as seconds can show that."""
    path = locate(workspace, quantized)
    files = sorted(path.rglob("*")) if path.is_dir() else [path.with_name(name) for name in shard_names(path.name)]
    # Hashing large files would delay the refusal. Stamps are enough, since the run itself reads the files again.
    stamps = [(str(file), stamp_of(str(file))) for file in files]
    cached(["readable", pin.files, stamps], bool, lambda: _headers_fit(workspace, pin, path))


def _headers_fit(workspace: Workspace, pin: Pin, path: Path) -> bool:
    """Return True, or raise the reason why not."""
    from parity.reference.quantization.checkpoint import Checkpoint
    from parity.reference.quantization.registry import open_quantized

    weights = open_quantized(path)
    with opened(resolve(workspace, pin), pin.trust_remote_code) as pinned:
        original = Checkpoint(pinned.folder, trust_remote_code=pin.trust_remote_code)
        original.config = pinned.config  # this one turns a config that cannot be loaded into a short message
        weights.check_headers(original)
    return True
