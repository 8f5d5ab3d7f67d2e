"""The memory that a role is given or allocates for itself, each tensor between two guard bands."""

import math
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch

from parity.kernels.harness.task import Draw, Operands, as_bytes, tensors_of
from parity.store.records.kernel_contract import Fault

Preparations = Mapping[str, Callable[[torch.Tensor], torch.Tensor]]
"""For each input that a peer takes in another layout, the function that puts it into that one."""

_MARKERS = {2: (torch.int16, 0x7FA5), 4: (torch.int32, 0x7FA5_7FA5), 8: (torch.int64, 0x7FA5_7FA5_7FA5_7FA5)}
"""By an element's size. They are NaN in bfloat16, float16 and float32, and no arithmetic produces these bits."""

_BAND_BYTES = 1 << 16
# Around an input, NaN in every float format, so that a read past the end shows in the output.
_INPUT_FILL, OUTPUT_FILL = 0xFF, 0xA5
_ALLOCATORS = {torch: ("empty", "empty_like", "zeros", "zeros_like"), torch.Tensor: ("new_empty", "new_zeros")}


def _marker(dtype: torch.dtype) -> tuple[torch.dtype, int]:
    """Return the integer type to view a tensor as, and the bits that mark an element as unwritten."""
    if dtype.itemsize > 1:
        return _MARKERS[dtype.itemsize]
    nan = 0x80 if str(dtype).endswith("fnuz") else 0xFF
    return torch.uint8, nan if dtype.is_floating_point else 0xA5


def poison(tensor: torch.Tensor) -> None:
    """Fill an output with a marker, so that elements which a kernel leaves unwritten can be found."""
    bits, marker = _marker(tensor.dtype)
    tensor.view(bits).fill_(marker)


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    bits, marker = _marker(tensor.dtype)
    return tensor.view(bits) == marker


class GuardedBuffer:
    """A tensor's memory, with a band of known bytes on either side."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device, fill: int) -> None:
        self._shape, self._dtype, self._fill = shape, dtype, fill
        self._memory = torch.full(
            (math.prod(shape) * dtype.itemsize + 2 * _BAND_BYTES,), fill, dtype=torch.uint8, device=device
        )
        self.bytes = self._memory[_BAND_BYTES:-_BAND_BYTES]

    def tensor(self) -> torch.Tensor:
        """Return a new view of the memory, so that a role which reshapes or repoints it affects no later call."""
        return self.bytes.view(self._dtype).view(self._shape)

    def overwritten_band(self) -> str | None:
        """Return how much of which band was overwritten, or None. The band is restored."""
        for side, band in (("before", self._memory[:_BAND_BYTES]), ("after", self._memory[-_BAND_BYTES:])):
            if touched := int((band != self._fill).sum()):
                band.fill_(self._fill)
                return f"{touched} bytes {side}"
        return None


class Slot:
    """One set of input and output buffers, and the draw that they hold."""

    def __init__(self, draw: Draw, preparations: Preparations | None = None) -> None:
        self._preparations = preparations or {}
        self._buffers = {
            name: GuardedBuffer(answer.expected.shape, answer.dtype, answer.expected.device, OUTPUT_FILL)
            for name, answer in draw.answers.items()
        }
        self.outputs = {name: buffer.tensor() for name, buffer in self._buffers.items()}
        self._read_only = []
        for name, one in tensors_of(draw.inputs).items():
            if name in draw.scratch:
                self._buffers[name] = GuardedBuffer(one.shape, one.dtype, one.device, OUTPUT_FILL)
                self._buffers[name].bytes.copy_(as_bytes(one))
            elif name not in draw.answers:
                self._buffers[name] = GuardedBuffer(one.shape, one.dtype, one.device, _INPUT_FILL)
                self._read_only.append(name)
        self.load(draw)

    @property
    def size(self) -> int:
        return sum(len(buffer.bytes) for buffer in self._buffers.values())

    def load(self, draw: Draw) -> None:
        self.draw = draw
        prepared = {name: prepare(draw.inputs[name].clone()) for name, prepare in self._preparations.items()}
        self._private = draw.inputs | prepared
        for name in self._read_only:
            self._buffers[name].bytes.copy_(as_bytes(self._private[name]))
        self.reset()

    def reset(self) -> None:
        """Mark the outputs as unwritten, and put back those that are updated in place. A workspace stays as it is."""
        for name, answer in self.draw.answers.items():
            if answer.before is None:
                poison(self.outputs[name])
            else:
                self._buffers[name].bytes.copy_(as_bytes(answer.before))

    def arguments(self) -> Operands:
        """Return the outputs that the kernel fills, and then the inputs in the reference's order."""
        views = {name: buffer.tensor() for name, buffer in self._buffers.items()}
        filled = {name: views[name] for name in self.outputs if name not in self.draw.inputs}
        return filled | {name: views.get(name, value) for name, value in self.draw.inputs.items()}

    def stray_write(self) -> Fault | None:
        """Return a fault for any write outside the outputs. The write is undone, so that it fails only this call."""
        overwritten = [(name, where) for name, buffer in self._buffers.items() if (where := buffer.overwritten_band())]
        if overwritten:
            return Fault("out-of-bounds", "wrote " + " and ".join(f"{where} '{name}'" for name, where in overwritten))
        for name in self._read_only:
            given = self._buffers[name].bytes
            private = as_bytes(self._private[name])
            if not torch.equal(given, private):
                changed = int((given != private).count_nonzero())
                self.load(self.draw)
                return Fault("input-changed", f"changed {changed:,} bytes of its input '{name}'")
        return None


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
            tensor = buffer.tensor()
            fill(tensor)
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
