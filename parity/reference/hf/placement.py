"""Deciding where a model's weights go before any is loaded: on the GPUs, then in host memory, then on disk."""

import os
import re
import shutil
import tempfile
import warnings
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from parity.errors import BadInput, CannotRun

_HOST_SHARE = 0.9
_PLACES = {"cpu": "in host memory", "disk": "on disk"}
BATCH_TOKENS = 4096
"""The padded size of a batch, which bounds the cache and the activations."""
GPU_LIMIT, HOST_LIMIT = "PARITY_GPU_MEMORY", "PARITY_HOST_MEMORY"
_PROMPT_TOKENS, _SCORED_TOKENS = 2100, 1024
_GPU_WORKSPACE = 768 * 2**20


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
    free = shutil.disk_usage(folder).free
    if needed > free:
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


def free_on_gpu(index: int) -> int:
    """Return the bytes that this process may still take on a GPU, within torch's own limit and the user's."""
    import torch

    free, total = torch.cuda.mem_get_info(index)
    used = torch.cuda.memory_allocated(index)
    allowed = min(int(torch.cuda.get_per_process_memory_fraction(index) * total), _limit(GPU_LIMIT) or total)
    return int(min(free + torch.cuda.memory_reserved(index), allowed) - used)


def free_on_host() -> int:
    """Return the bytes of host memory that are available, within a container's limit and the user's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no such file outside Linux, and it holds "max" without a limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return min(free, _limit(HOST_LIMIT) or free)


def _limit(variable: str) -> int | None:
    if not (text := os.environ.get(variable)):
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())):
        raise BadInput(f"{variable} is '{text}', but must be a size such as 8GB or 7.5GiB.")
    return max(int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1)), 1)


def working_memory(config: Any, itemsize: int, on_gpu: bool) -> int:
    """Estimate the bytes for one batch's cache and its largest step: the MLP, the attention scores or the logits."""

    values = config.to_dict()  # an attribute that differs between layers cannot be read from the config itself

    def size(name: str, default: int) -> int:
        value = values.get(config.attribute_map.get(name, name))
        return value if isinstance(value, int) and value else default

    hidden, heads = size("hidden_size", 0), size("num_attention_heads", 1)
    keys = size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    cache = BATCH_TOKENS * 2 * keys * size("num_hidden_layers", 0)
    mlp = BATCH_TOKENS * (3 * size("intermediate_size", 4 * hidden) + 4 * hidden)
    scores = 3 * heads * _PROMPT_TOKENS**2 if on_gpu else 0
    logits = 2 * _SCORED_TOKENS * size("vocab_size", 0)
    return itemsize * (cache + max(mlp, scores, logits)) + _GPU_WORKSPACE * on_gpu


def in_gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size, 0) / 1e6:.3g} MB"
