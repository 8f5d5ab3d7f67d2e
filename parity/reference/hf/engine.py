"""The `transformers` engine."""

import gc
import inspect
import platform
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from msgspec.structs import replace

from parity.engines.base import Engine, EngineSettings, Job
from parity.engines.devices import Device, find_device, rounds_float32
from parity.errors import BadInput, CannotRun, EngineFailure, brief
from parity.reference.hf.loading import ModelFolder, context_length, load_model, opened
from parity.reference.hf.placement import Placement, execution_devices, place
from parity.reference.hf.quantized import plain_weights
from parity.store.host.console import note, step
from parity.store.host.python import collector_paused
from parity.store.records.receipt import Identity
from parity.store.records.row import REFERENCE_DTYPES
from parity.store.records.trace import Output, Request
from parity.store.workspace.pins import Weights, resolve


class TransformersSettings(EngineSettings):
    attention: Literal["sdpa", "eager"] | None = None
    tf32: bool | None = None
    graph: bool = True
    """Whether a GPU replays a captured graph for each decode step."""


class TransformersEngine(Engine):
    settings_type = TransformersSettings
    config: TransformersSettings
    steers = True
    may_spread = True
    saves_memory = False
    device: Device
    checkpoint: ModelFolder

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.model: Any = None
        self.weights = Weights({}, {})
        self._runtime: dict[str, Any] = {}
        self._sources = [Path(sys.executable)]
        self._spread: dict[str, Any] = {}
        self._no_graph: str | None = None
        self._stream: Any = None
        self._chunks = False
        self._paths: set[str] = set()
        self._until_stopped = ExitStack()

    def start(self) -> None:
        job, target = self.job, self.job.target
        if target.dtype not in REFERENCE_DTYPES:
            raise BadInput(f"the transformers engine runs {', '.join(REFERENCE_DTYPES)}, not dtype '{target.dtype}'.")
        with step(f"loading the model in {target.dtype}"), collector_paused():
            self.device = find_device(target.backend)
            self.weights = resolve(job.workspace, job.pin, job.weights)
            if mismatch := self.weights.mismatch(job.pin):
                raise EngineFailure("wrong-weights", mismatch)
            self.checkpoint = self._until_stopped.enter_context(opened(self.files_to_load(), job.pin.trust_remote_code))
            self.load()
        if ignored := self.checkpoint.ignored:
            self._runtime["ignored_tensors"] = len(ignored)
            first = (self.checkpoint.unexplained or ignored)[0]
            note(f"the text model has no use for {len(ignored)} of the checkpoint's tensors, such as {first}")

    def files_to_load(self) -> Weights:
        """Return the files that the model is loaded from. Those of the pin have been checked by now."""
        return self._until_stopped.enter_context(plain_weights(self.weights, self.job.pin.trust_remote_code))

    def load(self) -> None:
        dtype = self.job.target.dtype
        skeleton = self.checkpoint.skeleton(dtype)
        placement = self.place(skeleton, skeleton.dtype.itemsize)
        # accelerate would compute on the CPU if the GPU held nothing, which must never pass for the GPU.
        if next(iter(placement.sizes)) != self.device.torch_name:
            raise CannotRun(f"not even the model's first layer fits in the memory of {self.device.details['name']}.")
        model = load_model(self.checkpoint, dtype, self.config.attention, placement)
        if placement.is_spread:
            self._spread["computed_on"] = execution_devices(model)
        off = "the weights are spread" if placement.is_spread else "the target turns it off"
        self.adopt(model, no_graph=off if placement.is_spread or not self.config.graph else None)
        self.allow_chunks()

    def allow_chunks(self) -> None:
        """Only a CPU pays for padding, and only in float32 does the shape of a batch leave the IDs alone."""
        from parity.reference.hf.decoding import why_no_graph

        target = self.job.target
        self._chunks = (target.backend, target.dtype) == ("cpu", "float32") and not why_no_graph(self.model)

    def place(self, skeleton: Any, itemsize: int) -> Placement:
        """Decide where the weights go, and say so if that is not simply the target's device."""
        self.checkpoint.matrices  # noqa: B018 (reading the headers refuses a broken file before a long load)
        placement = place(skeleton, self.device.torch_name, itemsize)
        if list(placement.sizes) != [self.device.torch_name]:
            if not self.may_spread:
                raise CannotRun(f"another copy of the weights does not fit on {self.device.torch_name}.")
            note(f"the weights do not fit on {self.device.torch_name}, so this will be slower: {placement}")
            self._spread = {"computed_on": [self.device.torch_name], "weights_on": list(placement.sizes)}
        return placement

    def adopt(self, model: Any, no_graph: str | None) -> None:
        """Decode with this model, once it is shown to lie on the target's device."""
        import torch
        import transformers

        from parity.reference.hf.decoding import why_no_graph

        target = self.job.target
        found = set(self._spread.get("computed_on") or (str(tensor.device) for tensor in model.parameters()))
        if self.device.torch_name not in found or len({name.partition(":")[0] for name in found}) > 1:
            raise EngineFailure("wrong-device", f"the weights are on {', '.join(sorted(found))}, not {target.backend}")
        self.model = model
        with suppress(TypeError, OSError):  # a class from a notebook has no file
            self._sources.append(Path(inspect.getfile(type(model))).resolve(strict=True))
        self._runtime = {
            "python": platform.python_version(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "attention": model.config._attn_implementation,
            "batch_size": target.batch_size,
        }
        if target.backend != "cpu":
            self._no_graph = no_graph or why_no_graph(model)

    def stop(self) -> None:
        self._until_stopped.close()
        self.model = None
        if self._runtime and self.job.target.backend != "cpu":
            import torch

            gc.collect()
            torch.cuda.empty_cache()

    def decode(self, requests: list[Request]) -> list[Output]:
        from parity.reference.hf.decoding import split

        context = context_length(self.model.config)
        try:
            with self.numerics(), collector_paused():
                return [output for batch in split(requests, context) for output in self._decode(batch)]
        except Exception as error:  # whatever the model raises is a failure of the code under test
            raise EngineFailure("crash", f"the model raised {brief(error)}") from None

    def _decode(self, batch: list[Request]) -> list[Output]:
        import torch

        from parity.reference.hf import decoding

        arguments = (self.model, batch, self.job.eos_ids, self.job.top_k)
        if decoding.needs_parts(self.model, len(batch[0].ids)):
            self._paths.add("loop")
            return decoding.decode_batch(*arguments, decoding.FrugalStepper)
        if self.job.target.backend != "cpu" and not self._no_graph:
            # One stream throughout, since each has its own cached memory and cuBLAS workspace.
            self._stream = self._stream or torch.cuda.Stream()
            self._stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(self._stream):
                    outputs = decoding.decode_batch(*arguments, decoding.GraphStepper)
                self._paths.add("graph")
                return outputs
            except decoding.NotCapturable as error:
                self._no_graph = f"capture failed with {brief(error.__cause__ or error, 100)}"
        self._paths.add("loop")
        chunked = decoding.FrugalStepper if self.saves_memory else decoding.ChunkedStepper
        return decoding.decode_batch(*arguments, chunked if self._chunks else decoding.Stepper)

    @contextmanager
    def numerics(self) -> Iterator[None]:
        """Apply the target's TF32 setting for this call alone, and record what is really in force."""
        import torch

        matmul, wanted = torch.backends.cuda.matmul, self.config.tf32
        before = matmul.fp32_precision
        if wanted is not None:
            matmul.fp32_precision = "tf32" if wanted else "ieee"
        try:
            if "tf32" not in self._runtime:
                self._runtime["tf32"] = rounds_float32(self.device)
            yield
        finally:
            matmul.fp32_precision = before

    def identity(self) -> Identity:
        runtime = dict(self._runtime)
        if self._paths:
            runtime["path"] = " and ".join(sorted(self._paths))
        if self._no_graph:
            runtime["no_graph"] = self._no_graph
        identity = Identity(
            platform=self.job.target.platform or self.device.platform,
            device=self.device.details | self._spread,
            runtime=runtime,
            executables={path.name: self.job.workspace.hashes.sha256(path) for path in self._sources},
        )
        if not self.weights.hashes:
            return identity
        state = "wrong" if self.weights.mismatch(self.job.pin) else "verified"
        return replace(identity, artifacts=self.weights.hashes, weights=state)
