"""Whether quantized tensors are a faithful copy of the pin's: each differs by no more than its type can lose."""

from dataclasses import dataclass

import torch
from torch import Tensor

from parity.reference.quantization.base import DequantizedTensor, QuantizedWeights
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.dequantize import EMBEDDINGS, HEADS, TensorStorage
from parity.reference.quantization.rescaling import Rescaling
from parity.store.host.console import progress
from parity.store.records.judgement import Problem
from parity.store.records.quantization import TensorLoss

_SIXTEEN_BITS = 2.0**-8
"""The most that rounding to bfloat16 can lose."""
_CALIBRATED = 2.0
"""A calibrated method gives up accuracy in the weights that matter least, so its limit is this many times wider."""
_LARGEST_ERROR = 0.8
"""A tensor of zeros has an error of 1, so no limit may come close to that."""
_ROW_ROOM, _ROW_LIMITS = 3.0, (0.5, 0.95)
"""One row scatters more than a whole tensor. Its limit is this multiple of the tensor's, within these bounds."""
_SCALE_ROOM = 0.01


@dataclass(frozen=True, slots=True)
class Fidelity:
    problems: list[Problem]
    """Each code is a cause of `explain`."""
    losses: list[TensorLoss]
    """Of each quantized tensor, worst first."""


def compare_tensors(
    weights: QuantizedWeights, storage: dict[str, TensorStorage], dequantized: Checkpoint, original: Checkpoint
) -> Fidelity:
    """Compare each dequantized tensor with the pin's. Tensors with the same kind of fault make one problem."""
    faults: dict[str, list[str]] = {"head-mapping": [], "weights": _missing(storage, original)}
    losses = []
    rescaling = Rescaling(original, dequantized) if weights.rescaled else None
    for name in progress(list(storage), "comparing with the pin: tensor"):
        found, expected = dequantized.read(name).float(), _expected(name, original, rescaling)
        if expected is None:
            faults["weights"].append(f"{name} is not among the pin's tensors")
            continue
        stored_as, allowed = storage[name].stored_as, storage[name].allowed_error
        limit = _limit(allowed * (_CALIBRATED if weights.calibrated else 1))
        if not (fault := _fault(found, expected, limit, stored_as)):
            losses += [TensorLoss(name, stored_as, float(f"{_error(found, expected):.3g}"))] if allowed else []
        elif _has_other_rope_layout(name, found, expected, limit, original):
            faults["head-mapping"].append(f"{name} has its rows in the order of RoPE's other layout")
        else:
            faults["weights"].append(f"{name} {fault}")
    problems = [
        Problem(cause, first + (f", and {len(others)} more tensors are wrong" if others else ""))
        for cause, messages in faults.items()
        for first, others in ((each, messages[1:]) for each in messages[:1])
    ]
    return Fidelity(problems, sorted(losses, key=lambda each: -each.error))


def fault_of(tensor: DequantizedTensor, original: Checkpoint) -> str | None:
    """Return how one tensor that was rounded to the nearest values differs too much from the pin's, if it does."""
    fault = _fault(tensor.values, original.read(tensor.name).float(), _limit(tensor.allowed_error), tensor.stored_as)
    return fault and f"{tensor.name} {fault}"


def _limit(allowed: float) -> float:
    return min(max(allowed, _SIXTEEN_BITS), _LARGEST_ERROR)


def _expected(name: str, original: Checkpoint, rescaling: Rescaling | None) -> Tensor | None:
    """Return what a tensor would be if nothing had been rounded, or None if the pin has no such tensor."""
    if name not in original.files:
        tied = _embedding(original) if name.endswith(HEADS) else None
        return original.read(tied).float() if tied else None
    return rescaling.expected(name) if rescaling else original.read(name).float()


def _embedding(original: Checkpoint) -> str | None:
    return next((name for name in original.files if name.endswith(EMBEDDINGS)), None)


def _missing(storage: dict[str, TensorStorage], original: Checkpoint) -> list[str]:
    def is_tied(name: str) -> bool:
        embedding = _embedding(original) if name.endswith(HEADS) else None
        return bool(embedding and torch.equal(original.read(name), original.read(embedding)))

    absent = (name for name in original.files if name not in storage and original.is_computed_with(name))
    return [f"{name} is missing" for name in absent if not is_tied(name)]


def _error(found: Tensor, expected: Tensor) -> float:
    return float(_norm(found - expected) / _norm(expected).clamp(min=1e-20))


def _norm(values: Tensor) -> Tensor:
    """Sum by rows first, since one float32 sum over a large tensor loses its small terms."""
    norm: Tensor = torch.linalg.vector_norm(torch.atleast_2d(values), dim=-1).double().norm()
    return norm


def _fault(found: Tensor, expected: Tensor, limit: float, stored_as: str) -> str | None:
    """Return how a tensor differs by more than rounding can explain, as the rest of a sentence about it."""
    if found.shape != expected.shape:
        return f"has the shape {list(found.shape)}, and {list(expected.shape)} in the pin"
    if not found.isfinite().all():
        return "holds NaN or infinity"
    error = _error(found, expected)
    found, expected = (each.reshape(-1, each.shape[-1] if each.ndim else 1) for each in (found, expected))
    squares = expected.square().sum(dim=1).double()
    scale = float((found * expected).sum(dim=1).double().sum() / squares.sum()) if squares.any() else 1.0
    # Rounding is unbiased but for clipping and for small values that become zero, which shrink a tensor slightly.
    is_scaled = abs(scale - 1) > _SCALE_ROOM + limit**2 + 3 * error / found.numel() ** 0.5
    if is_scaled and _error(found, scale * expected) <= limit:
        return f"is {scale:.3g} times the pin's"
    if error > limit or is_scaled:
        allowed = f"where {stored_as} can lose {limit:.1%}" if error > limit else f"and is {scale:.3g} times as large"
        return f"differs from the pin's by {error:.1%}, {allowed}"
    # A few wrong rows, such as one token's or one head's, are lost in the error of a whole tensor.
    rows = ((found - expected).square().sum(dim=1) / squares.clamp(min=float(squares.mean()) + 1e-40)).sqrt()
    if (worst := float(rows.max())) > min(max(_ROW_ROOM * limit, _ROW_LIMITS[0]), _ROW_LIMITS[1]):
        return f"differs from the pin's by {worst:.0%} in row {int(rows.argmax())}"
    return None


def _has_other_rope_layout(name: str, found: Tensor, expected: Tensor, limit: float, original: Checkpoint) -> bool:
    """Return whether Q or K is right but for the order within each head: in neighbouring pairs, or in two halves."""
    config = original.config.get_text_config()
    heads = config.num_attention_heads
    counts = {".q_proj.": heads, ".k_proj.": getattr(config, "num_key_value_heads", None) or heads}
    count = next((count for part, count in counts.items() if part in name), None)
    if not count or found.shape != expected.shape or len(found) % (2 * count):
        return False
    orders = (found.unflatten(0, split).transpose(1, 2).flatten(0, 2) for split in ((count, 2, -1), (count, -1, 2)))
    return any(_error(each, expected) <= limit for each in orders)
