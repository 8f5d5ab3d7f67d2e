"""Deciding where a model's weights go before any is loaded: on the GPUs, then in host memory, then on disk."""

import shutil
import tempfile
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any

from parity.errors import CannotRun
from parity.reference.hf.memory import free_on_gpu, free_on_host, in_gigabytes, working_memory

_HOST_SHARE = 0.9
_PLACES = {"cpu": "in host memory", "disk": "on disk"}


@dataclass(frozen=True, slots=True)
class Placement:
    device_map: dict[str, int | str]
    """By module, as accelerate takes it: a GPU's index, `cpu` or `disk`."""
    sizes: dict[str, int]
    """The bytes of weights in each place, such as `cuda:0`."""

    @property
    def is_spread(self) -> bool:
        return len(self.sizes) > 1 or "disk" in self.sizes

    def __str__(self) -> str:
        return ", ".join(f"{in_gigabytes(size)} {_PLACES.get(at, f'on {at}')}" for at, size in self.sizes.items())


def place(skeleton: Any, device: str, itemsize: int) -> Placement:
    """Place a model that computes on `device` with activations of `itemsize` bytes, or say what does not fit."""
    import torch

    home = torch.device(device)
    on_gpu, weights = home.type != "cpu", sum(each.nbytes for each in skeleton.parameters())
    working = working_memory(skeleton.config.get_text_config(), itemsize, on_gpu)
    free = free_on_gpu(home.index) if on_gpu else int(_HOST_SHARE * free_on_host())
    if weights + working <= free:
        return Placement({"": home.index if on_gpu else "cpu"}, {device: weights})
    if working > free:
        raise CannotRun(
            f"the model does not fit: beside its {in_gigabytes(weights)} of weights, which can lie elsewhere, it needs "
            f"about {in_gigabytes(working)} to compute in, and {device} has {in_gigabytes(free)} free."
        )
    room: dict[int | str, int] = {"cpu": free - working}
    if on_gpu:
        room = {index: max(free_on_gpu(index) - working, 0) for index in range(torch.cuda.device_count())}
        room["cpu"] = int(_HOST_SHARE * free_on_host())
    placement = _spread(skeleton, room)
    _check_disk(placement, skeleton)
    return placement


def _spread(skeleton: Any, room: dict[int | str, int]) -> Placement:
    try:
        from accelerate import infer_auto_device_map
    except ImportError:
        raise CannotRun(
            "the model does not fit on one device, and spreading it needs the package accelerate."
        ) from None

    with warnings.catch_warnings(action="ignore"):
        device_map = infer_auto_device_map(skeleton, room, list(skeleton._no_split_modules or ()))
    sizes = Counter[str]()
    for name, weight in skeleton.named_parameters():
        at = next(at for module, at in device_map.items() if not module or f"{name}.".startswith(f"{module}."))
        sizes[f"cuda:{at}" if isinstance(at, int) else at] += weight.nbytes
    return Placement(dict(device_map), dict(sizes))


def _check_disk(placement: Placement, skeleton: Any) -> None:
    """Most weights are read where they lie, but transformers joins a layer's experts and writes them out again."""
    stacked = sum(each.nbytes for each in skeleton.parameters() if each.ndim > 2)
    needed, folder = min(placement.sizes.get("disk", 0), stacked), tempfile.gettempdir()
    if needed > (free := shutil.disk_usage(folder).free):
        raise CannotRun(
            f"the model does not fit: it would have {placement}, and {folder} has {in_gigabytes(free)} free. "
            "Set TMPDIR to a larger disk."
        )


def execution_devices(model: Any) -> list[str]:
    """Return the devices on which accelerate runs the parts of a spread model."""
    import torch

    hooks = [module._hf_hook for module in model.modules() if hasattr(module, "_hf_hook")]
    devices = [getattr(each, "execution_device", None) for hook in hooks for each in getattr(hook, "hooks", [hook])]
    return sorted({str(torch.device(device)) for device in devices if device is not None})
