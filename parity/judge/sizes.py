"""Evidence that an error is larger than rounding's.

The evidence is the logarithm of a likelihood ratio: how much likelier a reading is from an engine with larger errors
than from a correct one. A correct engine makes that ratio reach N at most once in N runs.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.judge.constants import DISTURBED, FLIP_ROOM, LOUDEST, SHARED
from parity.judge.drift import Mask
from parity.judge.readings import Choices, Reading
from parity.judge.ties import own_flips
from parity.store.records.oracle import Floats, Ints, Ties

_NEVER = 1e-200
_FACTORS = 2 ** np.array([0.125, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7, 9, 12])
_SHARES = np.array([1, 1 / 8, 1 / 64])
"""A wrong engine is taken to have one of those multiples of the error, at one of these shares of its positions."""
_FLIP_SIZES = FLIP_ROOM ** np.arange(-3.0, 2)
"""The capture flips many ties at once, so a real flip may have far less effect."""


@dataclass(frozen=True)
class SizeEvidence:
    """One reading's evidence, for any group of its positions."""

    reading: Reading
    ties: Ties | None

    def _mixture(self, flips: Floats | None = None) -> tuple[Floats, Floats]:
        """Return what a correct engine may add to its noise, and the chance of each addition, as [kind, position].

        `flips` takes the place of the chances that a token goes to another expert.
        """
        noise, lines, spread = self.reading.noise, self.reading.errors.lines, self.reading.spread
        ones: Floats = np.ones(len(lines))
        events = [(noise.bursts[0] * ones, noise.bursts[1] * ones)] if noise.bursts[0] else []
        if ties := self.ties:
            flips = ties.chances if flips is None else flips
            events.append((flips[lines], own_flips(ties)[lines] / spread))
            events.append((DISTURBED * ones, ties.earlier[lines] / spread / FLIP_ROOM))
        left, sizes, chances = ones, [], []
        for chance, size in events:
            sizes += [factor * size for factor in _FLIP_SIZES]
            chances += [left * chance / len(_FLIP_SIZES)] * len(_FLIP_SIZES)
            left = left * (1 - chance)
        return np.stack([0 * ones, *sizes]), np.stack([left, *chances])

    @cached_property
    def _loudest(self) -> float:
        return LOUDEST * (self.reading.loudest if isinstance(self.reading, Choices) else 1)

    @cached_property
    def _log_ratios(self) -> Floats:
        """[wrong engine, position]"""
        reading, (sizes, chances) = self.reading, self._mixture()
        levels = self._loudest * np.concatenate([[1], _FACTORS])
        logarithms = np.stack([reading.log_likelihood(np.hypot(level, sizes)) for level in levels])
        logarithms = np.where(reading.known, logarithms, 0)
        unit = logarithms.max(axis=(0, 1))
        by_kind = np.exp(logarithms - unit)
        correct, *wrong = (by_kind * chances).sum(axis=1)
        if self.ties:  # an engine that flips at every near tie between experts
            wrong.append((by_kind[0] * self._mixture(1.0 * (self.ties.chances > 0))[1]).sum(axis=0))
        if isinstance(reading, Choices):  # one whose tokens have nothing to do with the model
            wrong.append((reading.errors.ranks == reading.logprobs.shape[1]) / np.exp(unit))
        ratios = (np.stack(wrong) + _NEVER) / (correct + _NEVER)
        return np.asarray(np.log(np.concatenate([share * ratios + (1 - share) for share in _SHARES])))

    def _discounted(self, sums: Floats, suspects: Ints) -> Floats:
        """Discount sums over positions of one prompt, of which so many speak for a fault. They are not independent."""
        # An early flip makes a whole prompt noisy, but which ties that overturns is still a matter of chance.
        shares_flips = self.ties and not isinstance(self.reading, Choices)
        correlation = DISTURBED if shares_flips else SHARED / self.reading.noise.tail
        return np.asarray(sums / (1 + correlation * np.maximum(suspects - 1, 0)))

    def of_windows(self, span: slice, size: int) -> Floats:
        """Return the evidence in each run of so many positions in one prompt's span."""
        windows = sliding_window_view(self._log_ratios[:, span], size, axis=1)
        return _log_mean(self._discounted(windows.sum(axis=2), (windows > 0).sum(axis=2)))

    def of_group(self, where: Mask) -> float:
        """Return the evidence in some positions of several prompts."""
        starts, inside = [span.start for span in self.reading.errors.spans.values()], self._log_ratios * where
        sums, suspects = (np.add.reduceat(each, starts, axis=1) for each in (inside, 1 * (inside > 0)))
        return float(_log_mean(self._discounted(sums, suspects).sum(axis=1)))

    def of_tokens(self, where: Mask) -> Floats:
        """Return the evidence in each chosen token: how seldom any of these positions gives one that unlikely."""
        assert isinstance(self.reading, Choices)
        sizes, weights = self._mixture()
        by_kind = self.reading.chances(np.hypot(self._loudest, sizes)[:, where], self.reading.below[where])
        chances = np.einsum("kpc,kp->pc", by_kind, weights[:, where])
        ordered = np.sort(chances, axis=None)
        ranks = self.reading.errors.ranks[where]
        own = chances[np.arange(len(chances)), ranks]
        as_unlikely = ordered.cumsum()[np.searchsorted(ordered, own, side="right") - 1]
        # Beyond the list there are tokens of every chance, so each position could give one that is as unlikely.
        is_beyond = ranks >= chances.shape[1] - 2
        return np.asarray(-np.log(np.maximum(as_unlikely, is_beyond * len(own) * own)))


def runner_up_evidence(choices: Choices, where: Mask) -> tuple[float, int, int]:
    """Return the evidence that near ties go to the runner-up, with how many did and how many there are.

    Noise of any size overturns at most half of them. The ties are counted from the closest on, as far as shows most.
    """
    ranks = choices.errors.ranks[where][np.argsort(choices.below[where, 1], kind="stable")]
    flips = np.concatenate([[0], np.cumsum(ranks[ranks < 2])])
    ties = np.arange(len(flips))
    rates = 1 - _SHARES[:, None] / 3
    evidence = _log_mean(flips * np.log(2 * rates) + (ties - flips) * np.log(2 - 2 * rates))
    best = int(evidence.argmax())
    return float(evidence[best]), int(flips[best]), best


def _log_mean(logarithms: Floats) -> Floats:
    return np.asarray(np.logaddexp.reduce(logarithms, axis=0) - np.log(len(logarithms)))
