"""Judging each of an engine's tensors against what the reference computes from the engine's earlier ones.

The reference runs on those tensors in float32, and again in bfloat16. The difference between the two is the noise.
The first wrong tensor is then narrowed down to the parts of the model that can have caused it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from parity.explain.layers.files import NamedTensors
from parity.explain.layers.points import Point, Points, States, as_rows, run_pass
from parity.reference.model import Reference
from parity.reference.patching import applied
from parity.reference.routing import flipping_ties, margin_errors, noting_choices
from parity.reference.widening import Float32Accumulation
from parity.store.records.layers import ComparedTensor, TensorStatus, WrongPart

MEAN_HEADROOM, TOKEN_HEADROOM = 3.0, 8.0
"""How many times the noise a tensor's mean error may be, and any one token's."""
_FLIP_HEADROOM = 3.0
_FEW_TOKENS = 8
_LEAST_NOISE = 2.0**-9
"""That of rounding a result to bfloat16, once."""
_NOT_FINITE = 1e9
_MUCH_CLOSER = 0.1


@dataclass(frozen=True, slots=True)
class MeasuredStates:
    tensors: dict[Point, ComparedTensor]
    """In the order in which the model reaches them."""
    theirs: States
    unaided: States
    """The reference running on its own, at the usual points too. Of some it holds only the last token."""
    coarseness: float


def coarseness(dtype: str, tokens: int) -> float:
    """Return a dtype's noise as a share of bfloat16's.

    That of float32 is well above its rounding, to allow for other orders of summation and for RoPE's angles, whose
    error grows with the position.
    """
    return max({"bfloat16": 1.0, "float16": 2.0**-3, "float32": 2.0**-10}[dtype], min(tokens * 2.0**-17, 1.0))


def measure(reference: Reference, ids: list[int], points: Points, named: NamedTensors, dtype: str) -> MeasuredStates:
    model, scale = reference.model, coarseness(dtype, len(ids))
    short = {point for point, tensor in named.tensors.items() if point.stage == "logits" and _is_one_row(tensor)}
    others = set(points.usual) - set(named.tensors)
    unaided = run_pass(model, ids, [*named.tensors, *others], {}, others | short)
    theirs = {
        point: as_rows(named.tensors[point], named.sources[point], len(ids), states.shape[1])
        for point, states in unaided.items()
        if point in named.tensors
    }
    last_only = {point for point, rows in theirs.items() if len(rows) == 1}
    with noting_choices(model) as exact_choices:
        exact = run_pass(model, ids, theirs, theirs, last_only)
    with reference.computing_in("bfloat16"), Float32Accumulation(), noting_choices(model) as rounded_choices:
        rounded = run_pass(model, ids, theirs, theirs, last_only)
    flipped = exact
    if exact_choices:
        with applied(flipping_ties(model, margin_errors(exact_choices, rounded_choices), scale)):
            flipped = run_pass(model, ids, theirs, theirs, last_only)
    tensors = {}
    for point, rows in theirs.items():
        errors, noise, flips = (relative_errors(each, exact[point]) for each in (rows, rounded[point], flipped[point]))
        noise = scale * noise.clamp(min=max(float(noise.median()), _LEAST_NOISE))
        accumulated = float(relative_errors(rows, unaided[point][-len(rows) :]).mean())
        tensors[point] = _judged(point, named.sources[point], errors, noise, flips, accumulated, len(ids))
    return MeasuredStates(tensors, theirs, unaided, scale)


def _is_one_row(tensor: Tensor) -> bool:
    return tensor.squeeze().ndim == 1


def relative_errors(found: Tensor, right: Tensor) -> Tensor:
    """Return each token's error as a share of its own size, so that the first token's huge values do not dominate."""
    sizes = right.double().norm(dim=-1)
    errors: Tensor = (found.double() - right).norm(dim=-1) / sizes.clamp(min=1e-3 * float(sizes.median()) + 1e-30)
    return errors.nan_to_num(_NOT_FINITE, _NOT_FINITE).clamp(max=_NOT_FINITE)


def _judged(
    point: Point, source: str, errors: Tensor, noise: Tensor, flips: Tensor, accumulated: float, length: int
) -> ComparedTensor:
    """Hold the mean error and the worst token's to their limits, and report whichever comes closer to its own."""
    allowance = _FLIP_HEADROOM * flips
    token_limits = TOKEN_HEADROOM * noise + allowance
    # If the pass in bfloat16 changed a token's experts too, its noise is as large as the flip.
    is_firm = flips <= noise / 2
    is_typical = is_firm & (noise <= TOKEN_HEADROOM * noise.median())
    worst = int((errors / token_limits).argmax())
    pairs = [(float(errors[worst]), float(token_limits[worst]))]
    if int(is_typical.sum()) >= _FEW_TOKENS:
        limits = MEAN_HEADROOM * noise + allowance
        pairs.append((float(errors[is_typical].mean()), float(limits[is_typical].mean())))
    error, limit = max(pairs, key=lambda pair: pair[0] / pair[1])
    status: TensorStatus = "wrong" if error > limit else "matches" if is_firm.any() else "near-tie"
    wrong = torch.nonzero(errors > token_limits).flatten().tolist()
    first = length - len(errors) + wrong[0] if wrong else None
    ties = int((~is_firm).sum())
    return ComparedTensor(point.name, source, point.stage, status, error, limit, accumulated, len(errors), ties, first)


def first_wrong(measured: MeasuredStates) -> WrongPart | None:
    """Return the part that computes the first wrong tensor from the tensors before it, which all match."""
    point = next((point for point, tensor in measured.tensors.items() if tensor.status == "wrong"), None)
    if point is None:
        return None
    suspects = _suspects(measured, point)
    stages = list(dict.fromkeys(suspects.values()))
    where = next(iter(suspects)) if len(suspects) == 1 else " to ".join(dict.fromkeys([stages[0], stages[-1]]))
    layers = [int(stage.removeprefix("layers.")) for stage in stages if stage.startswith("layers.")]
    return WrongPart(where, layers[0] if len(layers) == 1 else None, list(suspects), point.name, _hint(measured, point))


def _suspects(measured: MeasuredStates, wrong: Point) -> dict[str, str]:
    """Return the parts whose work no matching tensor has shown, each with its stage."""
    suspects: dict[str, str] = {}
    for point in measured.unaided:
        tensor = measured.tensors.get(point)
        if tensor and tensor.status == "matches":
            is_same_block = point.side == "input" and point.module is wrong.module
            # Blocks may run side by side, so only the residual stream vouches for the others in its own layer.
            keeps_layer = not (point.is_residual or is_same_block or (point.inside and point.inside == wrong.part))
            suspects = {name: stage for name, stage in suspects.items() if keeps_layer and stage == point.stage}
        elif point.part:
            suspects[point.part] = point.stage
        if point is wrong:
            break
    if not wrong.part and not (wrong.is_residual and suspects):  # a norm, an addition, or a piece of a block
        suspects[wrong.inside or wrong.name] = wrong.stage
    return suspects


def _hint(measured: MeasuredStates, wrong: Point) -> str | None:
    """Return a likely mistake in how the tensors were saved or named, if there are signs of one."""
    last = measured.theirs[wrong][-1:]
    if not bool(measured.theirs[wrong].isfinite().all()):
        return "it holds values that are not finite"
    errors = {
        point: float(relative_errors(last, states[-1:]))
        for point, states in measured.unaided.items()
        if states.shape[1] == last.shape[1]
    }
    closest = min(errors, key=errors.__getitem__)
    if errors[closest] < _MUCH_CLOSER * errors[wrong]:
        return f"it is much closer to the reference's {closest.name}, so its name may be mapped wrongly"
    tensor = measured.tensors[wrong]
    if tensor.error * measured.coarseness < tensor.limit:
        return "it is within the noise of bfloat16. If the engine is meant to round anything to 16 bits, give --dtype"
    if wrong is next(iter(measured.tensors)) and tensor.error > 0.5:
        return "no tensor before it matches, so check that the engine ran the same token IDs"
    return None
