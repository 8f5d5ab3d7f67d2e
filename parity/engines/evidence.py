"""Checking what an external engine reports of its weights and device against what the row requires."""

import os
from pathlib import Path, PurePosixPath
from typing import Any, Literal

from parity.engines.base import Job
from parity.engines.code import Started, code_of, why_unidentified
from parity.errors import CannotRun, EngineFailure
from parity.store.host.machine import cpu_name, cpu_platform, slug
from parity.store.records.receipt import Identity
from parity.store.records.row import Pin, Target

# torch, and so every server built on it, calls an AMD card "cuda".
_DEVICE_BACKENDS = {"cpu": ("cpu",), "cuda": ("cuda", "rocm"), "rocm": ("rocm",), "hip": ("rocm",)}


def weights_to_verify(pin: Pin, target: Target) -> dict[str, str]:
    """Return the hashes that an engine must show before its weights count as verified."""
    return target.artifacts or {name: digest for name, digest in pin.files.items() if name.endswith(".safetensors")}


class Evidence:
    """The facts that make up an engine's Identity. Adding one that contradicts the row raises EngineFailure."""

    def __init__(self, job: Job, *, local: bool = True) -> None:
        self._job, self._local = job, local
        self.runtime: dict[str, Any] = {}
        self.executables: dict[str, str] = {}
        self._code: dict[str, str] = {}
        self._unidentified: str | None = None
        self._device: dict[str, Any] = {}
        self._loaded: dict[str, str] = {}
        self._wrong = False
        self._needed = weights_to_verify(job.pin, job.target)

    def started(self, processes: list[Started]) -> None:
        """Record the code of the engine's processes."""
        try:
            self._code = code_of(self._job.workspace, processes)
            self._unidentified = why_unidentified(processes)
        except CannotRun as error:
            self._unidentified = str(error).rstrip(".")

    def loaded(self, hashes: dict[str, str]) -> None:
        """Record the hashes of files that the engine is known to have loaded."""
        self._loaded |= hashes
        self._compare(hashes)
        # Converted weights are declared on the target, so another file of their kind has taken their place.
        for wanted, digest in self._job.target.artifacts.items():
            unknown_files = [name for name, found in hashes.items() if found not in self._known().values()]
            for name in unknown_files if digest not in self._loaded.values() else ():
                if PurePosixPath(name).suffix == PurePosixPath(wanted).suffix:
                    self.wrong(f"the engine loaded {name} ({hashes[name][:12]}), not {wanted} ({digest[:12]})")

    def named(self, path: Path, *, proven: bool) -> None:
        """Hash a file or folder that the engine names. A match verifies it only if it is `proven` to be loaded."""
        if "\0" in str(path) or not os.access(path, os.R_OK):
            return
        if path.is_dir():
            paths = [path / name for name in self._job.target.artifacts or self._job.pin.files]
            files = {str(file.relative_to(path)): file for file in paths if file.is_relative_to(path)}
        else:
            files = {path.name: path} if proven or self._expected(path.name) else {}
        hashes = {name: self._job.workspace.hashes.sha256(file) for name, file in files.items() if file.is_file()}
        if proven:
            self.loaded(hashes)
        else:
            self._compare(hashes)

    def wrong(self, reason: str) -> None:
        """Fail the run because the engine has the wrong weights."""
        self._wrong = True
        raise EngineFailure("wrong-weights", f"wrong weights: {reason}.")

    def ran_on(self, device: object) -> None:
        """Record the device that the engine reports, such as "cpu" or "cuda:0". An unknown name is ignored."""
        kind, backend = str(device).partition(":")[0].lower(), self._job.target.backend
        if kind not in _DEVICE_BACKENDS:
            return
        self._device = {"type": backend if backend in _DEVICE_BACKENDS[kind] else kind}
        if self._device["type"] != backend:
            raise EngineFailure(
                "wrong-device", f"the engine says that it runs on {kind}, and the target names {backend}"
            )

    def identity(self) -> Identity:
        target = self._job.target
        on_this_cpu = self._local and target.backend == "cpu"
        reported = self.runtime.get("platform")
        if isinstance(reported, str):
            platform = slug(reported).lstrip("_.-") or target.backend
        else:
            platform = cpu_platform() if on_this_cpu else target.backend
        device = self._device | ({"name": cpu_name()} if on_this_cpu else {})
        return Identity(
            target.platform or platform,
            device,
            self.runtime,
            self.executables,
            self._loaded,
            self._weights(),
            code=self._code,
            unidentified=self._unidentified,
        )

    def _weights(self) -> Literal["verified", "unverified", "wrong"]:
        if self._wrong:
            return "wrong"
        return "verified" if self._needed and {*self._needed.values()} <= {*self._loaded.values()} else "unverified"

    def _known(self) -> dict[str, str]:
        return self._job.pin.files | self._job.target.artifacts

    def _expected(self, name: str) -> list[str]:
        """Return the hashes that the row allows for a file of this name, in whichever folder it lies."""
        for files in (self._job.target.artifacts, self._job.pin.files):
            if same := [files[other] for other in files if PurePosixPath(other).name == PurePosixPath(name).name]:
                return [files[name]] if name in files else same
        return []

    def _compare(self, hashes: dict[str, str]) -> None:
        for name, found in hashes.items():
            if (expected := self._expected(name)) and found not in expected:
                self._loaded[name] = found
                self.wrong(f"{name} has SHA-256 {found[:12]}, but the row says {expected[0][:12]}")
