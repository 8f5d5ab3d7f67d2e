"""The statistics of flips, which are the positions where an engine chose another token than the reference's best.

Rounding flips near-ties, and in no particular direction. A fault flips wider margins too, which raises the mean gap,
and it flips them the way that its fingerprint predicts.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.schema.oracle import Floats, Ints

_TEMPERATURE = math.sqrt(6) / math.pi
"""Taking the best of logits with noise of one nat is much like sampling at this temperature."""
_BURST_SHARE, _BURST_SIZE = 0.05, 2.5
"""This share of the positions is taken to be so many times noisier than expected."""
_LEVELS = np.geomspace(0.5, 32, 25)
"""The levels of noise that are tried on an engine's flips, as multiples of the reference's."""
_WIDEST_TIE = 10
_UNLISTED = 3
"""All the tokens outside the list count as this many of a late one in it."""
_GAP_CAP = 4
"""One position adds at most this much to the mean gap, so that a single burst of noise cannot fail a run."""
_MOST_ROUNDING = 1.2
_SURPRISE = math.log(100_000)
_GAP_TILTS = np.geomspace(0.02, 5, 12)
_DIRECTION_TILTS = np.geomspace(0.5, 64, 29)
_EFFECT_CAP = 3
_SIZES = (0.5, 0.7, 1, 1.4, 2)
_LEAST_CHANCE = 1e-6


@dataclass(frozen=True)
class Margins:
    """How far each candidate lies below the reference's best at some positions, in multiples of the noise there."""

    below: Floats
    """[position, candidate], best first."""
    ids: Ints
    """The candidates' token IDs."""

    def mean_gap(self, ranks: Ints) -> float:
        """Return how far the chosen candidates lie below the best, on average."""
        return float(np.minimum(_at(self.below, ranks), _GAP_CAP).mean())

    @cached_property
    def mean_gap_limit(self) -> float:
        """The mean gap that rounding exceeds less than once in 100,000 runs, by Chernoff's bound."""
        chances, gaps = _chances(self.below, _MOST_ROUNDING), np.minimum(self.below, _GAP_CAP)
        totals = [(np.log((chances * np.exp(tilt * gaps)).sum(axis=1)).sum() + _SURPRISE) / tilt for tilt in _GAP_TILTS]
        return float(min(totals)) / len(gaps)

    def level(self, ranks: Ints) -> float:
        """Return the noise that best accounts for the flips at near-ties, as a multiple of the reference's."""
        likelihoods = self._log_chances[:, np.arange(len(self._ties)), ranks[self._ties]].sum(axis=1)
        return float(_LEVELS[likelihoods.argmax()])

    def level_beside(self, ranks: Ints, effects: Floats) -> float:
        """Return `level` for an engine whose fault moves the candidates by about `effects`."""
        fits = []
        for size in _SIZES:
            below = self.below - size * effects
            moved = below - below.min(axis=1, keepdims=True)
            fits.append([np.log(_at(_chances(moved, level), ranks) + _LEAST_CHANCE).sum() for level in _LEVELS])
        return float(_LEVELS[np.max(fits, axis=0).argmax()])

    def direction(self, ranks: Ints, effects: Floats) -> tuple[float, float]:
        """Return how strongly the flips follow a fault's `effects` on the candidates: a z-score, and the fault's size.

        The z-score is the root of twice a log-likelihood ratio, whose tail stays normal even with few flips.
        """
        level = self.level(ranks)
        moves: Floats = effects[self._ties] - effects[self._ties, :1]
        chances = _chances(self.below[self._ties], level)
        if not (flips := chances[:, 1:].sum()) or not (typical := math.sqrt((chances * moves**2).sum() / flips)):
            return 0, 0
        # A few positions move far more than the rest, and must not decide the result alone.
        moves = moves.clip(-_EFFECT_CAP * typical, _EFFECT_CAP * typical)
        moves = _beyond_rounding(moves, self.below[self._ties], self.ids[self._ties], chances)
        found, deviation = _at(moves, ranks[self._ties]).sum(), math.sqrt((chances * moves**2).sum())
        best, gain = 0.0, 0.0
        for tilt in math.copysign(1, found) * _DIRECTION_TILTS / max(deviation, typical):
            if (ratio := tilt * found - np.log((chances * np.exp(tilt * moves)).sum(axis=1)).sum()) < gain:
                break
            best, gain = float(tilt), float(ratio)
        return math.copysign(math.sqrt(2 * gain), found), best * level * _TEMPERATURE

    @cached_property
    def _ties(self) -> Ints:
        return np.flatnonzero(self.below[:, 1] < _WIDEST_TIE)

    @cached_property
    def _log_chances(self) -> Floats:
        return np.log([_chances(self.below[self._ties], level) + _LEAST_CHANCE for level in _LEVELS])


def _chances(below: Floats, level: float) -> Floats:
    """Return the chance that noise of this level makes each candidate the best."""

    def at(noise: float) -> Floats:
        weights = np.exp(-below / (_TEMPERATURE * noise))
        weights[:, -2] *= 1 + _UNLISTED * (below.shape[1] > 2)
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))

    return np.asarray((1 - _BURST_SHARE) * at(level) + _BURST_SHARE * at(_BURST_SIZE * level))


def _beyond_rounding(moves: Floats, below: Floats, ids: Ints, chances: Floats) -> Floats:
    """Return the part of `moves` that rounding cannot imitate.

    More or less noise changes the number of flips. And 16-bit logits often tie exactly, which an argmax settles by the
    tokens' order. That favours common tokens, as some faults do.
    """
    is_flip = np.broadcast_to(np.arange(below.shape[1]) > 0, below.shape)
    every = np.stack([moves, is_flip, np.minimum(below, _WIDEST_TIE), ids < ids[:, :1]])
    every -= (chances * every).sum(axis=2, keepdims=True)
    products = np.einsum("apc,bpc->ab", every * chances, every)
    shares = np.linalg.lstsq(products[1:, 1:], products[1:, 0], rcond=None)[0]
    return np.asarray(every[0] - np.tensordot(shares, every[1:], 1))


def _at(values: Floats, ranks: Ints) -> Floats:
    return values[np.arange(len(ranks)), ranks]
