"""Guarding the tensors that a role allocates for itself, such as its workspaces and the outputs that it returns."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from parity.kernels.harness.buffers import OUTPUT_FILL, GuardedBuffer, poison
from parity.schema.kernel import Fault

_EMPTY = (torch.empty, torch.empty_like, torch.Tensor.new_empty)
_ZEROS = (torch.zeros, torch.zeros_like, torch.Tensor.new_zeros)


class GuardedAllocations(TorchFunctionMode):
    """While it is entered, new tensors lie between guard bands, and uninitialized ones hold the marker.

    torch's allocator rounds sizes up and hands back the block that the last call freed, with its right answer in it.
    That hides both a write past the end and a read of what was never written.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffers: list[tuple[str, GuardedBuffer]] = []

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        plain = func(*args, **(kwargs or {}))
        if func not in (*_EMPTY, *_ZEROS) or "out" in (kwargs or {}) or not self._can_guard(plain):
            return plain
        buffer = GuardedBuffer(plain.shape, plain.dtype, plain.device, OUTPUT_FILL)
        self._buffers.append((f"{str(plain.dtype).removeprefix('torch.')} {list(plain.shape)}", buffer))
        (poison if func in _EMPTY else torch.Tensor.zero_)(tensor := buffer.tensor())
        return tensor

    def _can_guard(self, tensor: torch.Tensor) -> bool:
        if torch.compiler.is_compiling() or tensor.device.type != self._device.type or tensor.layout != torch.strided:
            return False
        numeric = tensor.dtype != torch.bool and not tensor.is_complex()
        return numeric and tensor.numel() > 0 and tensor.is_contiguous() and not tensor.requires_grad

    def stray_write(self) -> Fault | None:
        for name, buffer in self._buffers:
            if where := buffer.overwritten_band():
                return Fault("out-of-bounds", f"wrote {where} a tensor of its own, {name}")
        return None
