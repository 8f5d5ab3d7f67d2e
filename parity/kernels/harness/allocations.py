"""Guarding the tensors that a role allocates for itself, such as its workspaces and the outputs that it returns."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch

from parity.kernels.harness.buffers import OUTPUT_FILL, GuardedBuffer, poison
from parity.schema.kernel_contract import Fault

_ALLOCATORS = {torch: ("empty", "empty_like", "zeros", "zeros_like"), torch.Tensor: ("new_empty", "new_zeros")}


class GuardedAllocations(ExitStack):
    """While it is entered, new tensors lie between guard bands, and uninitialized ones hold the marker.

    torch's allocator rounds sizes up and hands back the block that the last call freed, with its right answer in it.
    That hides both a write past the end and a read of what was never written.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._buffers: list[tuple[str, GuardedBuffer]] = []

    def __enter__(self) -> Self:
        # A TorchFunctionMode would see these calls too, but torch.compile cannot trace every function under one.
        for owner, names in _ALLOCATORS.items():
            for name in names:
                fill = poison if "empty" in name else torch.Tensor.zero_
                self.enter_context(patch.object(owner, name, self._guarding(getattr(owner, name), fill)))
        return self

    def _guarding(self, allocate: Callable[..., Any], fill: Callable[[torch.Tensor], object]) -> Callable[..., Any]:
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            plain = allocate(*arguments, **keywords)
            if torch.compiler.is_compiling() or "out" in keywords or not self._can_guard(plain):
                return plain
            if sys._getframe(1).f_globals.get("__name__", "").startswith("torch."):  # It is not the role's own.
                return plain
            buffer = GuardedBuffer(plain.shape, plain.dtype, plain.device, OUTPUT_FILL)
            self._buffers.append((f"{str(plain.dtype).removeprefix('torch.')} {list(plain.shape)}", buffer))
            fill(tensor := buffer.tensor())
            return tensor

        return guarded

    def _can_guard(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor or tensor.device.type != self._device.type or tensor.is_sparse:
            return False
        numeric = tensor.dtype != torch.bool and not tensor.is_complex()
        return numeric and tensor.numel() > 0 and tensor.is_contiguous() and not tensor.requires_grad

    def stray_write(self) -> Fault | None:
        for name, buffer in self._buffers:
            if where := buffer.overwritten_band():
                return Fault("out-of-bounds", f"wrote {where} a tensor of its own, {name}")
        return None
