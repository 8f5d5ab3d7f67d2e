"""Narrowing a wrong tensor down to the parts of the model that can have caused it."""

from parity.explain.layers.compare import MeasuredStates, relative_errors
from parity.explain.layers.points import Point
from parity.store.records.layers import WrongPart

_MUCH_CLOSER = 0.1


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
    if errors[closest := min(errors, key=errors.__getitem__)] < _MUCH_CLOSER * errors[wrong]:
        return f"it is much closer to the reference's {closest.name}, so its name may be mapped wrongly"
    tensor = measured.tensors[wrong]
    if tensor.error * measured.coarseness < tensor.limit:
        return "it is within the noise of bfloat16. If the engine is meant to round anything to 16 bits, give --dtype"
    if wrong is next(iter(measured.tensors)) and tensor.error > 0.5:
        return "no tensor before it matches, so check that the engine ran the same token IDs"
    return None
