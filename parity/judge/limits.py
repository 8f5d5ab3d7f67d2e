"""Which gate a target gets, and its limits."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from parity.errors import BadInput
from parity.judge.noise import Noise, any_noise, drift_of, noise_of
from parity.judge.ties import without_flips
from parity.schema.oracle import QUANTIZED, Ints, Oracle, Ties
from parity.schema.row import Gate, Limits, Target

FLOAT32_DRIFT = 0.0003
FLOAT32_HEADROOM = 4
# Multiples of the limit on a case's drift, for a target whose limits are in nats.
_PROMPT, _STRETCH, _GAP, _FINGERPRINT = 2.5, 4, 5, 0.5
# Multiples of the noise.
_LEAST_GAP, _LEAST_RATIO, _SAMPLING, _MEAN_ERROR = 6, 1.2, 3.0, 1.5
# Multiples of the worst that the reference itself did.
_OWN_GAP, _OWN_WORST = 3, 1.5
_SMALL_GROUP = 64


@dataclass(frozen=True, slots=True)
class Bounds:
    """A target's limits in nats. If they are `measured` from the reference, checks scale them by the local noise."""

    drift: float
    prompt_drift: float
    stretch_drift: float
    gap: float
    noise: Noise
    measured: bool = False
    own: Limits = Limits()  # noqa: RUF009 (frozen)
    ties: Ties | None = None

    @property
    def fingerprint(self) -> float | None:
        return self.own.fingerprint or (None if self.measured else _FINGERPRINT * self.drift)

    @property
    def uses_fingerprints(self) -> bool:
        """In float32 the limit on drift is already below anything that a fingerprint could add."""
        return bool(self.measured or self.own.drift or self.own.fingerprint)


def gate_of(target: Target, oracle: Oracle) -> Gate:
    if target.gate == "calibrated" and not oracle.has_floats:
        raise BadInput("this row's oracle has IDs only, which supports only the exact gate. Remove its `gate`.")
    return target.gate or ("calibrated" if oracle.has_floats and _arithmetic(target, oracle) != "float32" else "exact")


def _arithmetic(target: Target, oracle: Oracle) -> str:
    """Return the key of the noise that applies to a target: its dtype, unless it rounds more coarsely than that."""
    return QUANTIZED if target.is_quantized and QUANTIZED in oracle.noise else target.dtype


def bounds_of(target: Target, oracle: Oracle) -> Bounds | None:
    """Return the target's limits, or None if it sets none and the oracle has no noise for its dtype."""
    own, dtype = target.limits, _arithmetic(target, oracle)
    ties = oracle.ties.get(dtype)
    if not own.drift and (noise := noise_of(oracle, dtype)):
        drift = _MEAN_ERROR * oracle.golden.noise.get(dtype, noise.level)
        gap = own.gap or max(_LEAST_GAP, _OWN_GAP * noise.worst(1)) * noise.level
        return Bounds(drift, own.prompt_drift or math.inf, own.stretch_drift or math.inf, gap, noise, True, own, ties)
    if own.drift:
        drift = own.drift
    elif dtype == "float32":
        level = drift_of(without_flips(oracle, dtype)) if ties else oracle.golden.noise.get(dtype, 0)
        drift = max(FLOAT32_DRIFT, FLOAT32_HEADROOM * level)
    elif own.gap:
        drift = own.gap / _GAP
    else:
        return None
    prompt, stretch = own.prompt_drift or _PROMPT * drift, own.stretch_drift or _STRETCH * drift
    return Bounds(drift, prompt, stretch, own.gap or _GAP * drift, any_noise(oracle).at(drift / 2), False, own, ties)


def rounding_gap(spread: float) -> float:
    """Return the widest margin that rounding can overturn at a position whose noise is `spread` nats."""
    return max(_LEAST_GAP * spread, FLOAT32_DRIFT)


def ratio_limit(noise: Noise, positions: int) -> float:
    """Return the limit on an error as a multiple of the noise. It is wider for few positions than for many."""
    return _LEAST_RATIO + _SAMPLING * max(noise.burstiness, 1) / math.sqrt(max(positions, 1))


def gate_ratio_limit(noise: Noise, positions: int) -> float:
    """Return `ratio_limit`, raised for a small group to clear the reference's own worst group of that size."""
    own = _OWN_WORST * noise.worst(positions) if 0 < positions <= _SMALL_GROUP else 0
    return max(ratio_limit(noise, positions), own)


def float32_floors(oracle: Oracle) -> Callable[[Ints], float]:
    """Return a function for the least limit on float32 drift at some positions, since a few can be far noisier."""
    runs = without_flips(oracle, "float32") if "float32" in oracle.noise else None
    return lambda lines: 0 if runs is None else FLOAT32_HEADROOM * drift_of(runs[:, lines])
