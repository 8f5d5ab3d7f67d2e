"""Proving which device torch would use. There is no fallback."""

from dataclasses import dataclass
from typing import Any

from parity.errors import CannotRun
from parity.host.machine import cpu_name, cpu_platform, slug
from parity.schema.row import Backend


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
    # A ROCm build answers to the name "cuda" too: only the version fields tell the two apart.
    build = "rocm" if torch.version.hip else "cuda" if torch.version.cuda else "cpu"
    if build != backend:
        raise CannotRun(
            f"no {backend} device: torch {torch.__version__} is a {build} build. Install a {backend} build."
        )
    if not torch.cuda.is_available():
        raise CannotRun(f"no {backend} device: torch {torch.__version__} sees no GPU.")
    index = torch.cuda.current_device()
    card = torch.cuda.get_device_properties(index)
    architecture = card.gcnArchName if backend == "rocm" else f"sm_{card.major}{card.minor}"
    details = {
        "type": backend,
        "name": card.name,
        "architecture": architecture,
        "memory_mib": card.total_memory >> 20,
        "toolkit": torch.version.hip or torch.version.cuda,
    }
    return Device(f"cuda:{index}", slug(architecture.partition(":")[0]), details)


def rounds_float32(device: Device) -> bool:
    """Whether float32 products lose bits now, as with TF32. It is tried, since variables can override torch's flag."""
    import torch

    fine = torch.full((256, 256), 1 + 2**-15, device=device.torch_name)
    return not torch.equal(fine @ torch.eye(256, device=device.torch_name), fine)
