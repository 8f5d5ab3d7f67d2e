"""Which gate a target gets, and what its error is held to: the reference's noise, or else limits in nats."""

from dataclasses import dataclass

from msgspec.structs import asdict

from parity.errors import BadInput
from parity.judge.constants import DRIFT_PER_NOISE, FLOAT32_DRIFT, FLOAT32_HEADROOM, FROM_DRIFT, ROUNDING_GAP
from parity.judge.drift import Errors
from parity.judge.noise import Noise, any_noise, centre, drift_of, noise_of
from parity.judge.ties import less_flips, without_flips
from parity.store.records.oracle import QUANTIZED, Floats, Oracle, Ties
from parity.store.records.row import Gate, Limits, Target


@dataclass(frozen=True, slots=True)
class Bounds:
    noise: Noise
    measured: bool
    """Whether the noise is the reference's own in this dtype. If not, it is what the limit on drift implies."""
    limits: Limits
    """The limits in nats. Beside measured noise these are only the target's own, and each replaces one check."""
    own: Limits
    """Those that the target sets."""
    ties: Ties | None = None
    float32_errors: Floats | None = None
    """The reference's own, where the limits follow from them. A few positions can be far noisier than the rest."""
    has_long_sums: bool = False
    """Whether the noise has been widened for an engine that sums attention in float16."""

    @property
    def gap(self) -> float:
        """The widest margin that rounding overturns at a typical position."""
        return self.limits.gap or rounding_gap(self.noise.level)

    @property
    def uses_fingerprints(self) -> bool:
        """In float32 the limit on drift is already below anything that a fingerprint could add."""
        return bool(self.measured or self.own.drift or self.own.fingerprint)

    def float32_tie(self, line: int) -> float:
        """Return the widest margin at a position that float32 itself cannot settle."""
        errors = self.float32_errors
        return 0 if errors is None else ROUNDING_GAP * max(drift_of(centre(errors)), drift_of(centre(errors[:, line])))

    def less_flips(self, errors: Errors) -> Errors:
        """Return the errors with those that another expert can explain cut down, for sums of them."""
        # A limit in nats is on the drift itself, so an error that has been cut down must fit it with its mean.
        return less_flips(errors, self.ties, self.noise.spread / (1 if self.measured else DRIFT_PER_NOISE))


def gate_of(target: Target, oracle: Oracle) -> Gate:
    if target.gate == "calibrated" and not oracle.has_floats:
        raise BadInput("this row's oracle has IDs only, which supports only the exact gate. Remove its `gate`.")
    return target.gate or ("calibrated" if oracle.has_floats and _arithmetic(target, oracle) != "float32" else "exact")


def _arithmetic(target: Target, oracle: Oracle) -> str:
    """Return the key of the noise that applies to a target: its dtype, unless it rounds more coarsely than that."""
    return QUANTIZED if target.is_quantized and QUANTIZED in oracle.noise else target.dtype


def bounds_of(target: Target, oracle: Oracle) -> Bounds | None:
    """Return what the target is held to, or None if it sets no limits and the oracle has no noise for its dtype."""
    own, dtype = target.limits, _arithmetic(target, oracle)
    ties, float32_errors = oracle.ties.get(dtype), None
    if not own.drift and (noise := noise_of(oracle, dtype)):
        has_long_sums = dtype == "float16" and target.sums_in_float16
        noise = noise.with_long_sums(oracle) if has_long_sums else noise
        return Bounds(noise, measured=True, limits=own, own=own, ties=ties, has_long_sums=has_long_sums)
    if own.drift:
        drift = own.drift
    elif dtype == "float32":
        float32_errors = without_flips(oracle, dtype) if dtype in oracle.noise else None
        level = drift_of(without_flips(oracle, dtype)) if ties else oracle.golden.noise.get(dtype, 0)
        drift = max(FLOAT32_DRIFT, FLOAT32_HEADROOM * level)
    elif own.gap:
        drift = own.gap / FROM_DRIFT["gap"]
    else:
        return None
    implied = {name: multiple * drift for name, multiple in FROM_DRIFT.items()} | {"drift": drift}
    limits = Limits(**{name: value or implied[name] for name, value in asdict(own).items()})
    return Bounds(any_noise(oracle).at(drift / DRIFT_PER_NOISE), False, limits, own, ties, float32_errors)


def rounding_gap(spread: float) -> float:
    """Return the widest margin that rounding can overturn at a position whose noise is `spread` nats."""
    return max(ROUNDING_GAP * spread, FLOAT32_DRIFT)
