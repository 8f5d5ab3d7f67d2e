"""Evidence that an error points the way that a known fault does. It shows a fault that is smaller than the noise."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from parity.judge.constants import FALSE_ALARMS, LEAST_LEAN, OWN_LEAN
from parity.judge.drift import TINY, Errors, Mask
from parity.judge.known_faults import LOGIT_SCALE, LOGPROB_SCALE, REPETITION, KnownFault, known_fault
from parity.judge.noise import centre, drift_of
from parity.judge.readings import Choices, Confidence, Reading
from parity.store.records.oracle import Floats, Oracle


@dataclass(frozen=True, slots=True)
class Match:
    """The part of an engine's error that lies along one fingerprint."""

    name: str
    slope: float
    """How many times the fingerprint would make it."""
    strength: float
    """How far the fingerprint moves the reading, in nats."""
    r: float
    z: float
    """How many standard errors it lies from zero, if the positions are independent."""
    scatter: float
    """The standard error of `size`."""
    lean: float
    """The standard deviation of the `size` that rounding gives a correct engine, however many positions there are."""
    reach: float
    """The most that `z` can be, since a fingerprint that moves only a few positions cannot be told from chance."""

    @property
    def fault(self) -> KnownFault:
        return known_fault(self.name)

    @property
    def size(self) -> float:
        """In nats."""
        return abs(self.slope) * self.strength

    @property
    def change(self) -> float:
        """The relative change that would make it: 0.3 is 30% too high."""
        return self.fault.change_of(self.slope)

    @property
    def deviations(self) -> float:
        """How many standard deviations it lies beyond what rounding gives."""
        # A correct engine does favour the tokens that it has chosen before, since the same rounding chooses them again.
        if self.fault is REPETITION and self.slope < 0:
            return 0
        return min(abs(self.z), self.size / self.lean)

    @property
    def text(self) -> str:
        return self.fault.describe(self.change)


def deviations_for(chance: float) -> float:
    """Return how many standard deviations are reached, in either direction, with this chance."""
    return -NormalDist().inv_cdf(chance / 2)


def evidence_of(deviations: float) -> float:
    """Return the logarithm of N, where so many standard deviations are reached once in N runs."""
    chance = math.erfc(deviations / math.sqrt(2))
    return math.log(1 / chance) if chance > 1e-300 else deviations**2 / 2


SURE_Z = deviations_for(FALSE_ALARMS / 1000)
"""A match this clear is no accident, even as the best of a thousand."""
LEAST_FAULT = SURE_Z * LEAST_LEAN
"""An error under this share of the noise never counts as a fault."""


def matches(reading: Reading, where: Mask) -> list[Match]:
    """Match a reading against each fingerprint, best first. Each position is weighted by the inverse of its noise."""
    oracle, errors, noise = reading.oracle, reading.errors, reading.noise
    names, slopes, covered = slopes_at(oracle, errors, where & reading.has_direction)
    if not covered.any():
        return []
    if isinstance(reading, Confidence):
        # An engine may also scale its log-probabilities after the softmax, which moves the best one the other way.
        names, slopes = [*names, LOGPROB_SCALE.name], np.concatenate([slopes, reading.logprobs[None, covered]])
    found, view, length, scatter, nats = reading.linear(covered)
    directions, runs = view(slopes), view(noise.errors_at(errors.lines[covered]))

    squares = np.einsum("fpc,fpc->fp", directions, directions)
    lengths = np.sqrt(np.maximum(squares.sum(axis=1), TINY**2))
    products = np.einsum("pc,fpc->fp", found, directions)
    along = products.sum(axis=1) / lengths
    # This blend of the observed and the expected variance keeps z's tail normal even if a few positions dominate.
    scatters = np.sqrt(((products**2).sum(axis=1) / lengths**2 + 2 * scatter**2) / 3) + TINY
    reaches = math.sqrt(3) * lengths**2 / np.sqrt((squares**2).sum(axis=1) + TINY**4)

    own = np.abs(np.einsum("dpc,fpc->df", runs, directions)) / lengths / length
    leans = np.maximum(OWN_LEAN * own.max(axis=0, initial=0), max(LEAST_LEAN, drift_of(own)))
    # An engine as quiet as the reference's quieter run has as little of that lean.
    leans *= np.clip(scatter, noise.quietest, 1)
    r = along / max(float(np.linalg.norm(found)), TINY)
    columns = (along / lengths, lengths / length * nats, r, along / scatters, scatters / length * nats, leans * nats)
    every = [Match(*fields) for fields in zip(names, *(each.tolist() for each in (*columns, reaches)), strict=True)]
    is_blind = isinstance(reading, Choices)  # no scale of the logits changes a greedy choice
    shown = [each for each in every if each.reach > 1 and not (is_blind and each.fault is LOGIT_SCALE)]
    return sorted(shown, key=lambda match: -abs(match.r))


def slopes_at(oracle: Oracle, errors: Errors, where: Mask) -> tuple[list[str], Floats, Mask]:
    """Return the fingerprints' names, how they move the log-probabilities, and the positions that they cover."""
    if stored := oracle.fingerprints:
        where = where & np.isin(errors.lines, stored.positions)
    lines = errors.lines[where]
    logprobs = oracle.top_logprobs[lines].astype(np.float64)
    names, logits = [LOGIT_SCALE.name], centre(logprobs)[None]
    if stored:
        names += stored.names
        logits = np.concatenate([logits, centre(stored.slopes[:, np.searchsorted(stored.positions, lines)])])
    # The probabilities still add up to one. A wrong scale moves the tokens outside the list like its last one.
    shares = np.exp(logprobs)
    moved = (logits * shares).sum(axis=2)
    moved[0] += np.maximum(1 - shares.sum(axis=1), 0) * logits[0, :, -1]
    return names, logits - moved[:, :, None], where
