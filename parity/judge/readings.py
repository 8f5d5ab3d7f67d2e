"""The three things that an engine can show at a position: several log-probabilities, its best one, and its token.

Each is a reading of the same error in the logits. A reading says how likely it is under noise of a given size, and
what it would make of a known change to the logits. The checks need nothing else.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from parity.judge.constants import LEAST_VARIANCE, QUIET_ROOM, ROUNDING_GAP, UNLISTED
from parity.judge.drift import TINY, Errors, Mask
from parity.judge.noise import Noise, centre, drift_of
from parity.store.records.oracle import Floats, Ints, Oracle

_TEMPERATURE = math.sqrt(6) / math.pi
"""Taking the best of logits with noise of one nat is much like sampling at this temperature."""
_LEVELS = 2 ** np.arange(-1, 5.1, 0.25)
"""The levels of noise that are tried on an engine's choices."""


class Linear(NamedTuple):
    """A reading at some positions, as numbers that are a linear function of the error, plus noise."""

    found: Floats
    """[position, component]"""
    view: Callable[[Floats], Floats]
    """Takes changes to the candidates' log-probabilities in nats, as [change, position, candidate], to such numbers."""
    length: float
    """The length that the reference's own noise has in these numbers."""
    scatter: float
    """The standard deviation of the noise in `found`."""
    nats: float
    """The size of the reference's noise there."""


@dataclass(frozen=True)
class Reading(ABC):
    oracle: Oracle
    errors: Errors
    noise: Noise

    @cached_property
    def spread(self) -> Floats:
        """The noise of a logit at each judged position."""
        return np.asarray(self.noise.spread[self.errors.lines])

    @cached_property
    def logprobs(self) -> Floats:
        return self.oracle.top_logprobs[self.errors.lines].astype(np.float64)

    @property
    @abstractmethod
    def known(self) -> Mask:
        """The positions at which the engine showed this."""

    @property
    @abstractmethod
    def has_direction(self) -> Mask:
        """The positions at which this adds to what is known of the error's direction."""

    @abstractmethod
    def log_likelihood(self, scales: Floats) -> Floats:
        """Return the log-likelihood of each position, if its error has `scales` times the noise: [..., position]."""

    @abstractmethod
    def linear(self, where: Mask) -> Linear:
        """Return the reading at some of the positions where it is known."""

    @abstractmethod
    def words(self, where: Mask | slice) -> str:
        """Say what the engine showed at some positions."""


class Candidates(Reading):
    """How the listed log-probabilities have moved against each other."""

    @property
    def known(self) -> Mask:
        return np.asarray(self.errors.listed > 1)

    @property
    def has_direction(self) -> Mask:
        return np.asarray(self.errors.seen.sum(axis=1) > 1)

    @cached_property
    def ratios(self) -> Floats:
        return np.where(self.known, self.errors.least_spread / self.spread, np.nan)

    def log_likelihood(self, scales: Floats) -> Floats:
        return _student(
            self.ratios, np.minimum(self.errors.listed, self.logprobs.shape[1]) - 1, scales, self.noise.tail
        )

    def linear(self, where: Mask) -> Linear:
        spread = self.spread[where, None]
        found = _completed(self.errors, where, spread) / spread
        length = math.sqrt(len(found) * (found.shape[1] - 1))
        scatter = float(np.linalg.norm(found)) / length
        return Linear(found, lambda changes: centre(changes) / spread, length, scatter, drift_of(spread))

    def words(self, where: Mask | slice) -> str:
        return f"the error is {drift_of(self.ratios[where]):.3g} times the reference's own noise"


class Confidence(Reading):
    """How the best log-probability has moved. It shows a wrong normalization too."""

    @property
    def known(self) -> Mask:
        return np.isfinite(self.errors.best)

    @property
    def has_direction(self) -> Mask:
        return self.known

    @cached_property
    def sensitivity(self) -> Floats:
        """The variance of the best log-probability, as a share of a logit's."""
        shares = np.exp(self.logprobs)
        return np.asarray((1 - shares[:, 0]) ** 2 + (shares[:, 1:] ** 2).sum(axis=1))

    @cached_property
    def best_spread(self) -> Floats:
        """The error to expect. That is more where the reference's own runs show more."""
        spread = self.spread * np.sqrt(self.sensitivity + LEAST_VARIANCE)
        moved = np.minimum((self.logprobs + self.noise.errors_at(self.errors.lines)).max(axis=2), 0)
        return np.asarray(spread * max([1, *(drift_of(run) for run in (moved - self.logprobs[:, 0]) / spread)]))

    def log_likelihood(self, scales: Floats) -> Floats:
        return _student(self.errors.best / self.best_spread, 1, scales, self.noise.tail)

    def linear(self, where: Mask) -> Linear:
        spread = self.best_spread[where, None]
        found = self.errors.best[where, None] / spread
        length = math.sqrt(len(found))
        return Linear(found, lambda changes: changes[..., :1] / spread, length, drift_of(found), drift_of(spread))

    def words(self, where: Mask | slice) -> str:
        ratio = drift_of((self.errors.best / self.best_spread)[where])
        return f"the error of the best log-probability is {ratio:.3g} times the reference's own noise"


class Choices(Reading):
    """Which token the engine chose. It shows the error only where two tokens are nearly tied."""

    @property
    def known(self) -> Mask:
        return np.ones(len(self.errors.lines), bool)

    @property
    def has_direction(self) -> Mask:
        return np.asarray(self.errors.listed < 2)

    @cached_property
    def below(self) -> Floats:
        """How far each candidate lies below the best, in multiples of the noise. A last one stands for all others."""
        below = (self.logprobs[:, :1] - self.logprobs) / self.spread[:, None]
        return np.column_stack([below, below[:, -1]])

    @cached_property
    def loudest(self) -> float:
        """The most noise that the engine's own log-probabilities leave possible, as a share of the reference's.

        An engine whose log-probabilities are nearly exact has no rounding to blame for another token.
        """
        errors, width = self.errors, self.logprobs.shape[1]
        column = np.minimum(errors.ranks, width - 1)
        shown = _at(errors.seen, column) & (errors.ranks < width)
        variances = (Confidence(self.oracle, errors, self.noise).sensitivity * self.spread**2)[shown]
        if not variances.any():
            return 1
        level = math.sqrt((_at(errors.nats, column)[shown] ** 2).sum() / variances.sum())
        independent = variances.sum() ** 2 / (variances**2).sum()
        return min(1, QUIET_ROOM * (level + 1 / math.sqrt(independent)))

    def chances(self, scales: Floats | float, below: Floats | None = None) -> Floats:
        """Return the chance that noise makes each candidate the best, as [..., position, candidate]."""
        margins = (self.below if below is None else below) / np.asarray(scales)[..., None]
        weights = np.exp(np.interp(np.log1p(margins), *_log_odds(self.noise.tail)))
        weights[..., -1] *= UNLISTED
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))

    def log_likelihood(self, scales: Floats) -> Floats:
        return np.asarray(np.log(_at(self.chances(scales), self.errors.ranks)))

    def level(self, where: Mask, moves: Floats | None = None) -> float:
        """Return the multiple of the noise that fits the choices best, beside the best of some `moves` of the logits.

        Those are in nats, as [move, position, candidate].
        """
        below = self.below[None, where] - (0 if moves is None else _with_last(moves) / self.spread[where, None])
        below = below - below.min(axis=-1, keepdims=True)
        chances = np.stack([_at(self.chances(level, below), self.errors.ranks[where]) for level in _LEVELS])
        # A few tokens that no level explains, such as those of another expert, must not decide the level.
        likelihoods = np.log(chances + 1 / (1 + where.sum())).sum(axis=-1)
        return float(_LEVELS[likelihoods.max(axis=1).argmax()])

    def linear(self, where: Mask) -> Linear:
        level, below, spread = self.level(where), self.below[where], self.spread[where, None]
        chances = self.chances(level, below)
        roots = np.sqrt(chances) * (below[:, 1:2] < ROUNDING_GAP * level)

        def whitened(values: Floats) -> Floats:
            return np.asarray(roots * (values - (chances * values).sum(axis=-1, keepdims=True)))

        # More or less noise changes the number of flips. And 16-bit logits often tie exactly, which an argmax settles
        # by the tokens' order. That favours common tokens, as some faults do. Neither is evidence of a direction.
        ids = _with_last(self.oracle.top_ids[self.errors.lines[where]])
        columns = np.broadcast_to(np.arange(below.shape[1]), below.shape)
        imitable = whitened(np.stack([columns > 0, np.minimum(below, ROUNDING_GAP * level), ids < ids[:, :1]]))
        imitable = imitable.reshape(len(imitable), -1)
        inverse = np.linalg.pinv(imitable)

        def view(changes: Floats) -> Floats:
            viewed = whitened(_with_last(changes) / spread) / (_TEMPERATURE * level)
            flat = viewed.reshape(len(viewed), imitable.shape[1])
            return np.asarray(viewed - (flat @ inverse @ imitable).reshape(viewed.shape))

        is_chosen = columns == self.errors.ranks[where, None]
        found = roots * (is_chosen / chances - 1)
        length = math.sqrt((roots**2 * (1 - chances)).sum()) / (_TEMPERATURE * level)
        return Linear(found, view, max(length, TINY), 1, drift_of(spread))

    def words(self, where: Mask | slice) -> str:
        ranks, width = self.errors.ranks[where], self.logprobs.shape[1]
        expected = (1 - self.chances(self.loudest)[where, 0]).sum()
        outside = f", and {(ranks == width).sum()} are outside its top {width}" if (ranks == width).any() else ""
        return (
            f"{(ranks > 0).sum()} of {len(ranks)} tokens are not the reference's best, "
            f"where rounding changes about {expected:.2g}{outside}"
        )


def _student(ratios: Floats, count: Ints | int, scales: Floats, freedom: int) -> Floats:
    """Return the log-likelihood, less a constant, of `count` errors whose root mean square is `ratios`."""
    tail = (freedom + count) / 2 * np.log1p(count * (ratios / scales) ** 2 / freedom)
    return np.asarray(-count * np.log(scales) - tail)


@cache
def _log_odds(freedom: int) -> tuple[Floats, Floats]:
    """Return a table from log(1 + margin) to the log of the odds that noise of one overturns that margin."""
    steps = np.linspace(0, math.log(1e8), 4000)
    density = (1 + np.expm1(steps) ** 2 / 2 / freedom) ** (-(freedom + 1) / 2) * np.exp(steps)
    beyond = np.cumsum(density[::-1])[::-1]
    chances = beyond / beyond[0] / 2
    return steps, np.log(chances / (1 - chances))


def _at(values: Floats | Mask, columns: Ints) -> Floats:
    return np.asarray(values[..., np.arange(len(columns)), columns])


def _with_last(values: Floats | Ints) -> Floats:
    """Repeat the last candidate, for the tokens outside the list."""
    return np.concatenate([values, values[..., -1:]], axis=-1)


def _completed(errors: Errors, where: Mask, spread: Floats) -> Floats:
    """Centred errors, with the error to expect of each candidate that the engine left out.

    Only a candidate that rounding pushed down leaves the list. Without it, noise looks like a smaller logit scale.
    """
    seen, centred = errors.seen[where], errors.centred[where]
    scale = spread * max(drift_of(errors.spread[where, None] / spread), TINY)
    offsets = errors.offsets[where]
    for _ in range(3):
        bounds = np.clip((errors.ceilings[where] - offsets) / scale, -30, 30)
        below = np.ones(bounds.shape)
        below[~seen] = [math.erfc(-bound / math.sqrt(2)) / 2 for bound in bounds[~seen].tolist()]
        expected = -scale * np.exp(-(bounds**2) / 2) / math.sqrt(2 * math.pi) / below
        filled = np.where(seen, errors.nats[where], offsets + np.minimum(expected, centred))
        offsets = filled.mean(axis=1, keepdims=True)
    return centre(filled)
