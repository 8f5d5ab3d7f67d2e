"""A stand-in for the card, for kernels that are interpreted or only compiled.

A kernel's launcher often asks for the architecture or the number of compute units before it launches anything.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from parity.kernels.harness.launches import is_unusable

MI355X = ("hip", "gfx950", 64)
"""The card that the interpreter stands in for, as the arguments of Triton's GPUTarget."""

_CARDS = {"gfx950": (256, 9, 5), "gfx942": (304, 9, 4), 90: (132, 9, 0)}
"""The compute units and the capability of an MI355X, an MI300X and an H100."""


def stand_in_for(target: tuple[str, str | int, int], device: torch.device) -> None:
    """Answer for a card that is not there, for the rest of this process's life. The tensors are on `device`."""
    backend, arch, warp_size = target
    units, major, minor = _CARDS[arch]
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget(*target),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_active_torch_device=lambda: device,
        get_benchmarker=lambda: _call_once,
    )
    triton.runtime.driver.set_active(driver)
    card = SimpleNamespace(
        name=f"stand-in for {arch}", gcnArchName=str(arch), major=major, minor=minor, warp_size=warp_size
    )
    card.multi_processor_count = units
    patch.multiple(torch.cuda, current_device=lambda: 0, get_device_properties=lambda device=None: card).start()
    patch.multiple(torch.cuda.device, __init__=_nothing, __enter__=_nothing, __exit__=_nothing).start()
    if device.type == "meta":
        # Nothing runs, so the launcher may as well take the branches that it would take on the card.
        patch.object(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta)).start()
        patch.object(torch.version, "hip", (torch.version.hip or "7.0.0") if backend == "hip" else None).start()


def _nothing(*_: object) -> None:
    """Take the place of switching to a device and back."""


def _call_once(call: Callable[[], None], **_: Any) -> list[float]:
    """Take the place of the autotuner's timer. Every configuration runs, and the first that can wins."""
    try:
        call()
    except Exception as error:
        if not is_unusable(error):
            raise
        return [math.inf] * 3
    return [1.0] * 3
