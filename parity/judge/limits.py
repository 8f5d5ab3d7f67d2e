"""Which gate a target gets, and its limits."""

from dataclasses import dataclass

from parity.errors import BadInput
from parity.schema.oracle import Oracle
from parity.schema.row import Gate, Target

FLOAT32_DRIFT = 0.0003
# Multiples of the reference's own drift.
_FLOAT32_HEADROOM = 4
_HEADROOM = 2
# Multiples of the limit on drift over the whole run.
_PROMPT, _STRETCH, _GAP = 2.5, 4, 5


@dataclass(frozen=True, slots=True)
class Bounds:
    """In nats."""

    drift: float
    prompt_drift: float
    stretch_drift: float
    gap: float


def gate_of(target: Target, oracle: Oracle) -> Gate:
    if target.gate == "calibrated" and not oracle.has_floats:
        raise BadInput("this row's oracle has IDs only, which supports only the exact gate. Remove gate = 'calibrated'.")
    return target.gate or ("calibrated" if oracle.has_floats and target.dtype != "float32" else "exact")


def bounds_of(target: Target, oracle: Oracle) -> Bounds | None:
    """None for a quantized target that has no limits of its own."""
    own, noise = target.limits, oracle.golden.noise.get(target.dtype)
    if own.drift:
        drift = own.drift
    elif target.dtype == "float32":
        drift = max(FLOAT32_DRIFT, _FLOAT32_HEADROOM * (noise or 0))
    elif noise:
        drift = _HEADROOM * noise
    else:
        return None
    return Bounds(drift, own.prompt_drift or _PROMPT * drift, own.stretch_drift or _STRETCH * drift, own.gap or _GAP * drift)
