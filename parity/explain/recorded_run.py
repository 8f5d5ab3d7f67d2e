"""A recorded run, with its errors against the oracle and the noise to expect."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from parity.judge.checks import Sample
from parity.judge.drift import Errors, Mask, errors_of
from parity.judge.limits import Bounds, bounds_of
from parity.judge.noise import Noise, any_noise, drift_of
from parity.judge.scorecard import lengths_of
from parity.judge.verdict import judge, sample_of
from parity.store.records.judgement import Divergence, Judgement, Problem
from parity.store.records.oracle import Floats, Ints, Oracle
from parity.store.records.receipt import Receipt
from parity.store.records.row import Target
from parity.store.records.scores import Scores
from parity.store.records.trace import Output, Trace

_LEAST_RATIO, _SAMPLING = 1.2, 3.0
_LEAST_GAIN = 0.2**2
_MOST, _HALF, _AT_NOISE = 0.8, 0.5, 1.1


@dataclass(frozen=True)
class RecordedRun:
    oracle: Oracle
    target: Target
    outputs: dict[int, Output]
    judgement: Judgement
    scores: Scores | None = None

    @classmethod
    def of(cls, oracle: Oracle, target: Target, receipt: Receipt) -> "RecordedRun":
        trace = Trace.restored(receipt)
        target = replace(target, dtype=receipt.dtype).as_shown(receipt.identity.runtime)
        return cls(oracle, target, trace.outputs, receipt.judgement, trace.scores)

    @property
    def problems(self) -> list[Problem]:
        return self.judgement.problems

    @cached_property
    def errors(self) -> Errors:
        """The errors against the oracle, less what another expert at a near-tie can explain."""
        errors = errors_of(self.oracle, self.outputs)
        calm = self.bounds.less_flips(errors) if self.bounds else errors
        # What moves most positions that far is the fault, and cutting it down would hide its direction.
        return errors if 2 * (calm.squares < errors.squares).sum() > len(errors.lines) else calm

    @cached_property
    def bounds(self) -> Bounds | None:
        return bounds_of(self.target, self.oracle)

    @cached_property
    def own_text(self) -> Sample | None:
        """The engine's own text, if the reference scored it."""
        trace = Trace(sorted(self.outputs), self.outputs, scores=self.scores)
        sample, _ = sample_of(self.oracle, self.target, trace, self.errors, self.bounds)
        return sample if sample and sample.oracle is not self.oracle else None

    @cached_property
    def noise(self) -> Noise:
        return self.bounds.noise if self.bounds else any_noise(self.oracle)

    @cached_property
    def ratios(self) -> Floats:
        """Each judged position's error as a multiple of the noise there. NaN where the engine gave too little."""
        lines = self.errors.lines
        # Where the engine lists none of the oracle's candidates, the least error that explains this is all there is.
        lost = (self.errors.seen.sum(axis=1) < 2) & (self.errors.counts > 1)
        least = np.sqrt(self.errors.squares / np.maximum(self.errors.counts, 1))
        return np.asarray(np.where(lost, least, self.errors.spread) / self.noise.spread[lines])

    @property
    def comparable(self) -> Mask:
        """The positions whose errors may be compared. One log-probability gives a size only where the token differs."""
        return np.asarray(np.isfinite(self.ratios) & (self.errors.listed > 1))

    @cached_property
    def lengths(self) -> Ints:
        """How many tokens the engine attended to at each judged position."""
        return lengths_of(self.oracle, self.errors)

    @cached_property
    def failed(self) -> list[int]:
        """The prompts whose error a cause must account for. If no check points at some, that is all of them."""
        prompts, spans, found = self.oracle.golden.prompts, self.errors.spans, set[int]()
        for problem in self.beyond_rounding:
            group = [
                index for index in spans if problem.prompt in (None, index) and problem.case == prompts[index].case
            ]
            found.update([index for index in group if not self.is_clean(spans[index])] or group)
        return sorted(found) or list(spans)

    @property
    def failed_positions(self) -> Mask:
        return np.isin(self.errors.prompts, self.failed)

    @property
    def has_logprobs(self) -> bool:
        return bool(np.isfinite(self.ratios).any())

    def ratio(self, where: Mask | slice = slice(None)) -> float:
        """Return the error at some positions as a multiple of the noise."""
        return drift_of(self.ratios[where])

    def is_clean(self, where: Mask | slice) -> bool:
        """Return whether rounding can explain the error at some positions."""
        return self.share_of_limit(where) <= 1

    def share_of_limit(self, where: Mask | slice) -> float:
        """Return the error at some positions as a share of the most that rounding can explain."""
        return self.ratio(where) / ratio_limit(self.noise, int(np.isfinite(self.ratios[where]).sum()))

    def rounding_explains(self, divergence: Divergence) -> bool | None:
        """Return whether a divergence is a near-tie or within the target's limit on gaps. None if that is unknown."""
        if divergence.closeness != "clear":
            return True if divergence.closeness else None
        if divergence.margin is None or not self.bounds or divergence.margin > self.bounds.gap:
            return False
        return None if divergence.margin_from == "bound" else True

    @cached_property
    def beyond_rounding(self) -> list[Problem]:
        """The problems that rounding cannot explain, whichever gate the target has."""
        if not (self.bounds and self.oracle.has_floats):
            found = (each for result in self.judgement.prompts for each in result.divergences)
            return [] if all(self.rounding_explains(each) for each in found) else self.problems
        trace = Trace(sorted(self.outputs), self.outputs, scores=self.scores)
        return judge(self.oracle, replace(self.target, gate="calibrated"), trace, needs_logprobs=False).problems


def ratio_limit(noise: Noise, positions: int) -> float:
    """Return the most error, as a multiple of the noise, that a cause may leave unexplained at so many positions.

    This decides no verdict. It is wider for few positions, and for a model whose noise strikes unevenly.
    """
    squares = noise.held_out[np.isfinite(noise.held_out)] ** 2
    unevenness = float(squares.std() / squares.mean()) if squares.any() else 0
    return _LEAST_RATIO + _SAMPLING * max(unevenness, 1) / math.sqrt(max(positions, 1))


def explained(before: float, after: float) -> float:
    """Return the share of the error beyond the noise that a fault removes. Both are multiples of the noise."""
    gain = before**2 - after**2
    if gain < _LEAST_GAIN * min(before, 1) ** 2 or gain <= 0:
        return 0
    return gain / max(before**2 - 1, gain)


def accounts_for(before: float, after: float, limit: float) -> bool:
    """Return whether a fault may be named: it leaves the error within `limit`, and removes most of what was beyond.

    All three are multiples of the noise. Close to the noise the share is uncertain, so half is enough there.
    """
    return after <= limit and explained(before, after) >= (_HALF if after <= _AT_NOISE else _MOST)
