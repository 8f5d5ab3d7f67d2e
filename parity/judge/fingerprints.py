"""Detecting an error that is smaller than the noise, by projecting it on the fingerprints of known faults."""

import math
from dataclasses import dataclass

import numpy as np

from parity.judge.drift import Errors, Mask
from parity.judge.noise import Noise, centre, drift_of
from parity.schema.oracle import Floats, Oracle

INT8, LOGIT_SCALE, ROPE_THETA = "int8-weights", "logit-scale", "rope-theta"
MIN_Z = 5
"""Standard errors. A run is held to about a hundred fingerprints, so chance alone gets there once in 10,000 runs."""
_LEAST_SIZE = 0.2
_OWN_BIAS = 2
_DESCRIPTIONS = {
    "rope-theta": "RoPE theta",
    "norm-epsilon": "the norms' epsilon",
    "attention-scale": "the attention scale",
    "logit-scale": "the scale of the logits",
}


@dataclass(frozen=True, slots=True)
class Match:
    """The part of an engine's error that lies along one fingerprint."""

    name: str
    change: float
    """The relative change that would make it: 0.3 is 30% too high."""
    size: float
    """In nats."""
    r: float
    z: float
    chance: float
    """The size that the reference's own rounding can reach along this fingerprint."""

    def limit(self, allowed: float | None = None) -> float:
        """Return the size at which this match fails: it must exceed what is allowed and be significant."""
        return max(allowed or self.chance, MIN_Z * self.size / max(abs(self.z), 1e-9), 1e-12)


def describe(name: str, change: float) -> str:
    """Return a fault and its size in words."""
    if name == INT8:
        return "the weights are rounded to 8-bit integers"
    what = _DESCRIPTIONS.get(name, f"the output of {name}")
    if round(change, 2) >= 1:
        return f"{what} is about {float(f'{1 + change:.2g}'):g} times too high"
    if change <= -0.95:
        return f"{what} is far too low"
    return f"{what} is about {float(f'{100 * abs(change):.2g}'):g}% too {'high' if change > 0 else 'low'}"


def matches(oracle: Oracle, errors: Errors, noise: Noise, where: Mask) -> list[Match]:
    """Match the error against each fingerprint, best first. Each position is weighted by the inverse of its noise."""
    names, slopes, covered = slopes_at(oracle, errors, where & (errors.seen.sum(axis=1) > 1))
    if not covered.any():
        return []
    lines = errors.lines[covered]
    spread = noise.spread[lines, None]
    found, directions = _completed(errors, covered, spread) / spread, slopes / spread
    whole = math.sqrt(len(lines) * (found.shape[1] - 1))
    return projected(names, found, directions, noise.runs[:, lines], whole, drift_of(spread), noise.quietest)


def projected(
    names: list[str], found: Floats, directions: Floats, runs: Floats, whole: float, nats: float, quietest: float
) -> list[Match]:
    """Project the error `found` on each of `directions`, and return the matches, best first.

    These and the reference's `runs` are in multiples of the noise, which is `nats` and has a length of `whole`.
    """
    lengths = np.maximum(np.sqrt(np.einsum("fpc,fpc->f", directions, directions)), 1e-30)
    products = np.einsum("pc,fpc->fp", found, directions)
    along = products.sum(axis=1) / lengths
    z = products.sum(axis=1) / np.maximum(np.sqrt((products**2).sum(axis=1)), 1e-30)
    r = along / max(np.linalg.norm(found), 1e-30)

    own = np.abs(np.einsum("dpc,fpc->df", runs, directions)) / lengths / whole
    # A value that is rounded once and used at every position, such as a weight, gives noise a slight direction.
    chance = np.maximum(_OWN_BIAS * own.max(axis=0, initial=0), max(_LEAST_SIZE, MIN_Z * drift_of(own)))
    # An engine as quiet as the reference's quieter run has as little of that direction.
    chance *= np.clip(np.linalg.norm(found) / whole, quietest, 1)
    changes = np.where(np.array(names) == ROPE_THETA, np.expm1(np.clip(along / lengths, -9, 9)), along / lengths)
    columns = (changes, np.abs(along) / whole * nats, r, z, chance * nats)
    every = [Match(*fields) for fields in zip(names, *(column.tolist() for column in columns), strict=True)]
    return sorted(every, key=lambda match: -abs(match.r))


def slopes_at(oracle: Oracle, errors: Errors, where: Mask) -> tuple[list[str], Floats, Mask]:
    """Return the fingerprints' names, their slopes, and the positions that they cover. The logit scale is added."""
    if stored := oracle.fingerprints:
        where = where & np.isin(errors.lines, stored.positions)
    lines = errors.lines[where]
    names, slopes = [LOGIT_SCALE], [oracle.top_logprobs[None, lines]]
    if stored:
        names += stored.names
        slopes.append(stored.slopes[:, np.searchsorted(stored.positions, lines)])
    return names, centre(np.concatenate(slopes, dtype=np.float64)), where


def _completed(errors: Errors, where: Mask, spread: Floats) -> Floats:
    """Centred errors, with the error to expect of each candidate that the engine left out.

    Only a candidate that rounding pushed down leaves the list. Without it, noise looks like a smaller logit scale.
    """
    seen, centred = errors.seen[where], errors.centred[where]
    scale = spread * max(drift_of(errors.spread[where, None] / spread), 1e-9)
    offsets = errors.offsets[where]
    for _ in range(3):
        bounds = np.clip((errors.ceilings[where] - offsets) / scale, -30, 30)
        below = np.ones(bounds.shape)
        below[~seen] = [math.erfc(-bound / math.sqrt(2)) / 2 for bound in bounds[~seen].tolist()]
        expected = -scale * np.exp(-(bounds**2) / 2) / math.sqrt(2 * math.pi) / below
        filled = np.where(seen, errors.nats[where], offsets + np.minimum(expected, centred))
        offsets = filled.mean(axis=1, keepdims=True)
    return centre(filled)
