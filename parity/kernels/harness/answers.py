"""The reference's answer for one output, and the arithmetic in which outputs are compared with it."""

from dataclasses import dataclass

import torch

from parity.store.records.kernel_contract import EXACT, Contract, ErrorGate


@dataclass(frozen=True, slots=True)
class Answer:
    """What one output must hold, and how closely."""

    expected: torch.Tensor
    """In float32, or in int64 for an integer output."""
    dtype: torch.dtype
    gate: ErrorGate
    before: torch.Tensor | None = None
    """For an output that is updated in place, what it holds before the call."""
    counted: torch.Tensor | None = None
    """Which elements set the scale of an error and the total of a share, or None for all.

    They are the finite ones that the reference writes. The rest of a large cache would otherwise hide a wrong update.
    """

    @property
    def peak(self) -> float:
        """The largest magnitude among the counted elements."""
        counted = self.select(self.expected)
        return float(counted.abs().max()) if len(counted) else 0.0

    def select(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the counted elements of a tensor that has the output's shape."""
        return tensor.flatten() if self.counted is None else tensor[self.counted]


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor as float32 or int64. torch can do little with FP8, and small integers would wrap around."""
    return tensor.float() if tensor.is_floating_point() else tensor.long()


def rounded(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Return the nearest values that `dtype` holds, widened again."""
    if not dtype.is_floating_point:
        return values.round().long() if values.is_floating_point() else values
    if dtype.itemsize == 1:  # A GPU saturates on the way to FP8.
        values = values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return values.to(dtype).float()


def differs(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Return which elements differ. NaN equals NaN."""
    return (one != other) & ~(one.isnan() & other.isnan())


def answer_from(
    contract: Contract,
    name: str,
    given: object,
    shape: tuple[int, ...],
    before: torch.Tensor | None,
    device: torch.device,
    *,
    exact: bool,
) -> Answer:
    """Return the answer that the reference gave for an output. Raise ValueError if it cannot serve as one."""
    dtype = getattr(torch, contract.dtype_of(name))
    if not dtype.is_floating_point:
        if not isinstance(given, torch.Tensor) or given.is_floating_point():
            raise ValueError("must return integers for an integer output")
    elif not isinstance(given, torch.Tensor) or given.dtype not in (torch.float32, torch.float64):
        raise ValueError("must return float32: in 16 bits it would use up much of the limit itself")
    if given.shape != shape or not given.numel():
        source = "output_shape()" if before is None else "inputs()"
        raise ValueError(f"gives the shape {tuple(given.shape)}, and {source} {shape}")
    expected, gate = widened(given).to(device), EXACT if exact else contract.gate_of(name)
    finite = expected.isfinite()
    if before is None and finite.all():
        return Answer(expected, dtype, gate)
    written = torch.ones_like(finite) if before is None else differs(expected, widened(before))
    if (written & expected.isnan()).any():
        raise ValueError("is not finite")
    if (written & ~finite).any() and not contract.all_outputs[name].allow_inf:
        raise ValueError("is not finite. If its infinities are meant, set allow_inf under [outputs]")
    return Answer(expected, dtype, gate, before, written & finite if (written & finite).any() else finite)
