"""The memory that a role is given: its inputs and its output, each between two guard bands."""

import math

import torch

from parity.kernels.harness.task import Draw, Tensors, as_bytes
from parity.schema.kernel import Fault

POISON = 0x7FA5
"""NaN in bfloat16 and float16, and twice over in float32. No arithmetic produces these bits."""

_BAND_BYTES = 1 << 16
# Around an input, NaN in every float format, so that a read past the end shows in the output.
_INPUT_FILL, _OUTPUT_FILL = 0xFF, 0xA5


def poison(tensor: torch.Tensor) -> None:
    """Fill an output with POISON, so that elements which a kernel leaves unwritten can be found."""
    if tensor.element_size() == 2:
        tensor.view(torch.int16).fill_(POISON)
    else:
        tensor.view(torch.int32).fill_(POISON << 16 | POISON)


def poisoned(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.element_size() == 2:
        return tensor.view(torch.int16) == POISON
    return tensor.view(torch.int32) == (POISON << 16 | POISON)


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

    def __init__(self, draw: Draw, dtype: torch.dtype) -> None:
        device = draw.expected.device
        self._inputs = {
            name: GuardedBuffer(one.shape, one.dtype, device, _INPUT_FILL) for name, one in draw.inputs.items()
        }
        self._out = GuardedBuffer(draw.expected.shape, dtype, device, _OUTPUT_FILL)
        self.out = self._out.tensor()
        self.load(draw)

    @property
    def size(self) -> int:
        return sum(len(buffer.bytes) for buffer in (self._out, *self._inputs.values()))

    def load(self, draw: Draw) -> None:
        self.draw = draw
        for name, buffer in self._inputs.items():
            buffer.bytes.copy_(as_bytes(draw.inputs[name]))

    def arguments(self) -> Tensors:
        return {"out": self._out.tensor()} | {name: buffer.tensor() for name, buffer in self._inputs.items()}

    def stray_write(self) -> Fault | None:
        """Return a fault for any write outside the output. The write is undone, so that it fails only this call."""
        for name, buffer in ({"out": self._out} | self._inputs).items():
            if where := buffer.overwritten_band():
                return Fault("out-of-bounds", f"wrote {where} '{name}'")
        for name, buffer in self._inputs.items():
            if not torch.equal(buffer.bytes, private := as_bytes(self.draw.inputs[name])):
                changed = int((buffer.bytes != private).count_nonzero())
                self.load(self.draw)
                return Fault("input-changed", f"changed {changed:,} bytes of its input '{name}'")
        return None
