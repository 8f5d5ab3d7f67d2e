"""A patched model's process. It decodes and reports what ran; parity's own process gives the verdict."""

import importlib.util
import os
import sys
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, NoReturn

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from parity.engines.base import Job
from parity.errors import BadInput, DidNotStart, EngineFailure
from parity.kernels.files import shown_path
from parity.kernels.harness.file_access import is_installed
from parity.kernels.harness.launches import LAUNCHES
from parity.kernels.harness.loading import Kernel, RoleFailed, load_kernel, load_module, role_errors
from parity.kernels.harness.worker import open_device, serve
from parity.kernels.patches.calls import CallRecorder, entry_points, library_functions, name_of
from parity.kernels.patches.engine import PatchJob, PatchReply
from parity.kernels.patches.proof import Patch, hash_files
from parity.reference.hf.engine import TransformersEngine
from parity.store.records.kernel_contract import Fault
from parity.store.records.receipt import Identity, PatchEvidence
from parity.store.records.trace import Output, Request

_MOST_NAMES = 20
_ABOVE_NOISE = 4
"""How many times as much as a plain repeat the output must change when the kernel is left out."""


class CountedKernel:
    """The candidate as a patch gets it. It counts its calls, and can be switched off to show that it matters."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self.calls, self.is_off = 0, False

    def __call__(self, **arguments: Any) -> Any:
        if not self.is_off:
            self.calls += 1
            return self._kernel(**arguments)
        return arguments["out"].zero_() if "out" in arguments else None


class PatchedModel(TransformersEngine):
    may_spread = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._patch = Patch.of(job.workspace, job.target)
        self._files = self._patch.hashes()
        self._installed: set[CodeType] = set()
        self._replaced: set[CodeType] = set()
        self._own_entries: set[CodeType] = set()
        self._is_users = cache(self._is_users_file)
        # A kernel row's candidate is counted and switched off, which shows more than its callers' code can.
        self._recorder = CallRecorder() if self._patch.candidate else CallRecorder(self._is_users)
        self._kernel: CountedKernel | None = None
        self._kernel_calls, self._kernel_matters = 0, False

    def adopt(self, model: Any, no_graph: str | None) -> None:
        # A graph would run the patch's Python once, while it is captured, and never again.
        super().adopt(self._patched(model), no_graph="the model is patched")
        if "triton" in sys.modules:
            self._runtime["triton"] = sys.modules["triton"].__version__

    def _patched(self, model: Any) -> Any:
        patch, root = self._patch, self.job.workspace.root
        self._own_entries, functions = entry_points(model), library_functions(model)
        sys.dont_write_bytecode = True
        sys.path += [str(path.parent) for path in (patch.file, patch.candidate) if path] + [str(root)]
        _, arch, _ = open_device(self.job.target.backend)
        LAUNCHES.watch(arch)
        loading = CallRecorder()
        try:
            with role_errors(patch.file), loading.recording():
                self._kernel = CountedKernel(load_kernel(patch.candidate, None, arch)) if patch.candidate else None
                function = getattr(load_module(patch.file), patch.function, None)
                if not callable(function):
                    raise BadInput(f"{shown_path(root, patch.file)} defines no function '{patch.function}'.")
                returned = function(model, self._kernel) if self._kernel else function(model)
        except RoleFailed as failure:
            raise DidNotStart(f"the model could not be patched ({failure}).") from None
        self._hash_files(loading)
        self._replaced = library_functions(model) - functions
        model = returned if isinstance(returned, torch.nn.Module) and hasattr(returned, "config") else model
        self._installed = entry_points(model) - self._own_entries
        return model.eval()

    def _hash_files(self, recorder: CallRecorder) -> None:
        """Add the user's own Python files that have run. Each keeps the hash that it had at first."""
        own = [Path(name).resolve() for name in recorder.files if self._is_users(name)]
        self._files = hash_files(self.job.workspace.root, own) | self._files

    def _is_users_file(self, name: str) -> bool:
        file, homes = Path(name).resolve(), (self.job.workspace.root, self._patch.file.parent)
        return any(map(file.is_relative_to, homes)) and not is_installed(file) and file.is_file()

    def decode(self, requests: list[Request]) -> list[Output]:
        before = self._kernel.calls if self._kernel else 0
        try:
            with self._recorder.recording():
                outputs = super().decode(requests)
        finally:
            calls = self._kernel.calls - before if self._kernel else 0
            self._kernel_calls += calls
            self._hash_files(self._recorder)
        if calls and not (self._kernel_matters or self._recorder.saw_interpreter):
            self._kernel_matters = self._differs_without_kernel(requests, outputs)
        return outputs

    def _differs_without_kernel(self, requests: list[Request], outputs: list[Output]) -> bool:
        """Decode a batch again as it is, and then with the kernel switched off."""
        assert self._kernel
        noise = _distance(outputs, super().decode(requests))
        self._kernel.is_off = True
        try:
            return _distance(outputs, super().decode(requests)) > _ABOVE_NOISE * noise
        finally:
            self._kernel.is_off = False

    def identity(self) -> Identity:
        ran, called = super().identity(), self._recorder.called
        users = {name for name in {code.co_filename for code in called | self._replaced} if self._is_users(name)}
        patched = {code for code in called if code.co_filename in users} | (called & (self._installed | self._replaced))
        # A library may replace more functions than this model has a use for.
        expected = self._installed | {code for code in self._replaced if code.co_filename in users}
        passed_over = [
            name for trace in self._recorder.traces.values() for name in trace.passed_over(self._own_entries)
        ]
        evidence = PatchEvidence(
            files=sorted(self._files),
            called=sorted(map(name_of, patched))[:_MOST_NAMES],
            uncalled=sorted([*map(name_of, expected - called), *passed_over])[:_MOST_NAMES],
            kernel_calls=self._kernel_calls,
            kernel_matters=self._kernel_matters,
            emulated=self._recorder.saw_interpreter,
        )
        return replace(ran, executables=ran.executables | self._files, patch=evidence)


def _distance(first: list[Output], second: list[Output]) -> float:
    """Return the largest difference between two runs' top log-probabilities. A NaN counts as infinitely far."""
    largest = 0.0
    for one, other in zip(first, second, strict=True):
        length = min(len(one.ids), len(other.ids))
        gaps = np.abs(one.top_logprobs[:length] - other.top_logprobs[:length])
        largest = max(largest, float(np.nan_to_num(gaps, nan=np.inf).max(initial=0)))
    return largest


class PatchWorker:
    _engine: PatchedModel | None = None

    def answer(self, line: bytes) -> PatchReply:
        """Answer the first line, which is the job, or a later one, which is a batch."""
        outputs, fault = [], None
        try:
            if self._engine:
                outputs = self._engine.decode(msgspec.json.decode(line, type=list[Request]))
            else:
                self._engine = PatchedModel(msgspec.json.decode(line, type=PatchJob).job())
                self._engine.__enter__()
        except EngineFailure as failure:
            fault = Fault(failure.code, str(failure))
        assert self._engine
        return PatchReply(identity=self._engine.identity(), outputs=[each.stored(0) for each in outputs], fault=fault)


def main() -> NoReturn:
    if os.environ["TRITON_INTERPRET"] == "1" and importlib.util.find_spec("triton"):
        from parity.kernels.harness.interpreter import patch_interpreter

        patch_interpreter()
    serve(PatchWorker().answer, PatchReply)
