"""Finding the device that torch would use for a backend. A missing GPU never falls back to the CPU."""

from dataclasses import dataclass
from typing import Any

from parity.engines.gpu import find_gpu
from parity.errors import CannotRun
from parity.store.host.machine import cpu_name, cpu_platform, slug
from parity.store.records.row import Backend


@dataclass(frozen=True, slots=True)
class Device:
    torch_name: str
    platform: str
    details: dict[str, Any]


def find_device(backend: Backend) -> Device:
    import torch

    if backend == "cpu":
        capability = torch.backends.cpu.get_cpu_capability()
        details = {"type": "cpu", "name": cpu_name(), "capability": capability, "threads": torch.get_num_threads()}
        return Device("cpu", cpu_platform(capability), details)
    gpu = find_gpu(backend)
    details = {
        "type": backend,
        "name": gpu.name,
        "architecture": gpu.architecture,
        "memory_mib": gpu.memory_mib,
        "toolkit": gpu.toolkit,
    }
    return Device(gpu.torch_name, slug(gpu.arch), details)


def rounds_float32(device: Device) -> bool:
    """Return whether float32 products lose bits, as with TF32. It is measured, since torch's flag can be overridden."""
    import torch

    fine = torch.full((256, 256), 1 + 2**-15, device=device.torch_name)
    return not torch.equal(fine @ torch.eye(256, device=device.torch_name), fine)


def backend_here(wanted: str) -> Backend:
    """Return this backend if the machine has its device, and otherwise the CPU, on which a large model is slow."""
    if wanted == "cpu":
        return "cpu"
    try:
        find_gpu(wanted)
    except CannotRun:
        return "cpu"
    return "rocm" if wanted == "rocm" else "cuda"
