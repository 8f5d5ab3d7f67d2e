"""Comparing a role's output with the reference."""

import torch

from parity.kernels.harness.buffers import poisoned
from parity.kernels.harness.task import Draw
from parity.schema.kernel import ErrorGate, Fault, Reading


def malformed(result: object, like: torch.Tensor) -> Fault | None:
    """Return a fault if a role's result is not a dense tensor with the right device, shape and dtype."""
    if type(result) is not torch.Tensor:
        return Fault("not-a-tensor", f"returned a {type(result).__name__}, and only a plain torch.Tensor is read")
    if result.layout != torch.strided or result.device != like.device:
        return Fault(
            "not-a-tensor", f"returned a {result.layout} tensor on {result.device}, not a dense one on {like.device}"
        )
    if result.shape != like.shape:
        return Fault("shape", f"gave the shape {tuple(result.shape)}, not {tuple(like.shape)}")
    if result.dtype != like.dtype:
        return Fault("dtype", f"gave {result.dtype}, not {like.dtype}")
    if any(stride == 0 and size > 1 for stride, size in zip(result.stride(), result.shape, strict=True)):
        return Fault("shape", "gave a broadcast view of a smaller tensor")
    return None


def read(output: torch.Tensor, draw: Draw, gate: ErrorGate) -> Reading:
    """Return an output's error, or a fault that an error figure would hide, such as NaN or unwritten elements."""
    expected, size = draw.expected, output.numel()
    if not output.isfinite().all():
        if unwritten := int(poisoned(output).count_nonzero()):
            return Fault("unwritten", f"left {unwritten:,} of {size:,} output elements unwritten")
        return Fault(
            "non-finite", f"{int((~output.isfinite()).count_nonzero()):,} of {size:,} elements are NaN or infinite"
        )
    if not output.any() and expected.to(output.dtype).any():
        return Fault("zeros", "the output is all zeros")
    if draw.exact:
        return int((output != expected.to(output.dtype)).count_nonzero()) / size
    return measure(output, expected, gate)


def measure(output: torch.Tensor, expected: torch.Tensor, gate: ErrorGate) -> float:
    """Return the figure that the gate limits: the largest relative error, or the share of elements out of tolerance."""
    distance = (output.float() - expected).abs_()
    if gate.atol is None or gate.rtol is None:
        return min(float(distance.max()) / (float(expected.abs().max()) or 1.0), 1e30)
    return int((distance > gate.atol + gate.rtol * expected.abs()).count_nonzero()) / output.numel()
