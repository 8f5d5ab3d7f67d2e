"""Engines made from objects in the caller's own process."""

import platform
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from parity.engines.base import Engine, Job
from parity.engines.devices import find_device
from parity.errors import EngineFailure, brief
from parity.reference.hf.engine import TransformersEngine
from parity.store.host.machine import cpu_platform
from parity.store.records.receipt import Identity
from parity.store.records.trace import Output, Request

Decode = Callable[[list[int], int], Any]
"""From a prompt's IDs and `max_new_tokens` to the new IDs, or to `{"ids": ..., "logprobs": ...}`."""


class _FunctionReply(msgspec.Struct):
    ids: list[int]
    logprobs: list[list[tuple[int, float]]] = []


class FunctionEngine(Engine):
    gives_logprobs = False

    def __init__(self, job: Job, function: Decode) -> None:
        super().__init__(job)
        self._function = function

    def decode(self, requests: list[Request]) -> list[Output]:
        return [self._output(request) for request in requests]

    def _output(self, request: Request) -> Output:
        try:
            given = self._function(list(request.ids), request.max_new_tokens)
        except Exception as error:  # whatever it raises is a failure of the code under test
            raise EngineFailure("crash", f"the function raised {brief(error)}") from None
        try:
            fields = dict(given) if isinstance(given, Mapping) else {"ids": given}
            reply = msgspec.convert(msgspec.to_builtins(fields, enc_hook=lambda array: array.tolist()), _FunctionReply)
            return Output.of(reply.ids, reply.logprobs, self.job.top_k)
        except (msgspec.ValidationError, AttributeError, TypeError, OverflowError) as error:
            raise EngineFailure("malformed", f"the function gave no list of new token IDs ({brief(error)})") from None

    def identity(self) -> Identity:
        target = self.job.target
        name = target.platform or (cpu_platform() if target.backend == "cpu" else target.backend)
        return Identity(name, runtime={"python": platform.python_version()})


class ModelEngine(TransformersEngine):
    """Runs the caller's transformers model with its patches and hooks. Its weights cannot be verified."""

    def __init__(self, job: Job, model: Any) -> None:
        super().__init__(job)
        self._given, self._was_training = model, model.training

    def start(self) -> None:
        self.device = find_device(self.job.target.backend)
        # A caller's hook would run once, while the graph is captured, and never again.
        self.adopt(self._given.eval(), no_graph="the model is the caller's")

    def stop(self) -> None:
        self._given.train(self._was_training)
        super().stop()


def backend_of(model: Any) -> str:
    import torch

    return "cpu" if model.device.type == "cpu" else "rocm" if torch.version.hip else "cuda"
