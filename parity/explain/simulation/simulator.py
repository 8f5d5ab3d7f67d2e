"""Applying a fault to the reference, to measure how much of an engine's error it accounts for."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from parity.explain.likeness import evident_dtype
from parity.explain.recorded_run import RecordedRun, accounts_for, explained, ratio_limit
from parity.explain.simulation.fault import SimulatedFault
from parity.judge.drift import Mask
from parity.judge.noise import SIXTEEN_BIT, drift_of
from parity.reference import architecture
from parity.reference.faults import rounded_everywhere
from parity.reference.model import Reference
from parity.reference.patching import ModelChange, applied
from parity.reference.quantization.rounding import to_integers
from parity.reference.replay import ForcedSequence, Replay, sequence_of
from parity.store.host.words import count
from parity.store.records.judgement import Cause
from parity.store.records.oracle import Floats
from parity.store.records.trace import NO_TOKEN

FAR_BELOW_NOISE = 1 / 3
_STEPS = 8
_LEAST_PROGRESS, _NEARBY = 0.99, 1.15
_LONGEST = 48
_GROSS_ERROR = 0.3
_FLIPPED = 0.15
"""The share of positions at which 16-bit rounding may choose another expert than the faulty reference does."""
_LEAST_Z, _SURE_Z = 2, 4
_FEWEST_CANDIDATES, _CLEAR_EFFECT = 20, 2
"""No fault matches the errors of so many log-probabilities by chance, if it moves them this many times the noise."""
_ONE_PROMPT = 1.5
"""The multiple of its limit that a single prompt may keep."""
_OF_FAILURE = 0.5
"""The least share that a fault must remove in the prompts that failed, which may be few among those simulated."""
_THROUGH_QUANTIZATION = 0.85
"""The most that a fault may leave of an error whose noise is only estimated."""
_FLOAT32_REST, _ROUNDING_REST = 1 / 1000, 1 / 5
"""What may be left of the error: by a fault that also amplifies float32's rounding, and by one that is a rounding."""


@dataclass(frozen=True, slots=True)
class FaultFit:
    """How well a simulated fault of one size matches the engine's error."""

    fault: SimulatedFault
    size: float
    effect: Floats
    """In multiples of the noise, and NaN at the positions that were not simulated."""
    before: float
    after: float
    """The error as a multiple of the noise, once the reference has the fault too."""
    positions: int
    z: float
    """The gain over all positions, in standard errors."""
    share: float
    """Of the error beyond the noise."""
    is_whole: bool
    """The fault leaves little more than the noise, in every prompt."""
    noise: str = "the noise"

    @property
    def cause(self) -> Cause:
        evidence = (
            f"giving the reference that fault takes the error from {self.before:.3g} times {self.noise} "
            f"to {self.after:.2g}, over {count(self.positions, 'position')}"
        )
        return Cause(self.fault.name, self.fault.words(self.size), evidence, self.fault.where)


def sequence_to_simulate(run: RecordedRun, index: int, prompt_ids: list[int] | None = None) -> ForcedSequence:
    span = run.errors.spans[index]
    return sequence_of(run.oracle, index, min(span.stop - span.start, _LONGEST), prompt_ids)


class FaultSimulator:
    """Compares faults with some prompts of a run, on the engine's own candidates so that a large fault drops none."""

    def __init__(self, run: RecordedRun, reference: Reference, prompts: list[int], requests: int) -> None:
        """A fault that tells prefill from decoding takes a pass a request, so it gets so many of each prompt's."""
        self.model: Any = reference.model
        self._run, self._reference, self._requests = run, reference, requests
        self._sequences = {index: sequence_to_simulate(run, index) for index in prompts}
        self._candidates = run.oracle.top_ids.copy()
        logprobs, listed = np.zeros(self._candidates.shape), np.zeros(self._candidates.shape, bool)
        for index, sequence in self._sequences.items():
            output, lines = run.outputs[index].head(len(sequence.lines)), np.array(sequence.lines)
            width = min(output.top_ids.shape[1], run.oracle.top_ids.shape[1])
            ids, values = output.top_ids[:, :width], output.top_logprobs[:, :width]
            good = (ids > NO_TOKEN) & (ids < (run.oracle.golden.vocab_size or 0)) & (np.abs(values) < 1000)
            self._candidates[lines, :width], logprobs[lines, :width] = np.where(good, ids, 0), np.where(good, values, 0)
            listed[lines, :width] = good
        self.replay = Replay(self.model, self._candidates, list(self._sequences.values()))
        lines = self.replay.lines
        self._listed, self.spread = listed[lines], run.noise.spread[lines, None]
        self._prompts = run.errors.prompts[np.searchsorted(run.errors.lines, lines)]
        self._failed = np.isin(self._prompts, run.failed)
        self._may_flip = run.target.dtype != "float32" and bool(architecture.blocks(self.model, "experts"))
        self.tokens_replayed = 0
        self._base, self._is_gross = self.replay.unchanged(), False
        self.observed = self.in_noise_units(logprobs[lines] - self._base)
        # A grossly wrong engine's candidates are about level for it and far apart for the reference, so whatever
        # flattens the logits would seem to help. Whole log-probabilities also ask that they be the likely ones.
        own = self.in_noise_units(self._base)
        if (self.observed * own).sum() < -_GROSS_ERROR * (own**2).sum():
            self._base, self._is_gross = self.replay.logprobs(), True
            self.observed = self.in_noise_units(logprobs[lines] - self._base)

    @property
    def tokens(self) -> int:
        return sum(len(each.ids) for each in self._sequences.values())

    @property
    def longest(self) -> int:
        return max(len(each.ids) for each in self._sequences.values())

    def in_noise_units(self, nats: Floats) -> Floats:
        """Return errors in nats as multiples of the noise."""
        nats = np.where(self._listed, np.nan_to_num(nats, nan=1e3, posinf=1e3, neginf=-1e3), 0)
        return np.asarray((nats if self._is_gross else self.centred(nats)) / self.spread)

    def centred(self, values: Floats) -> Floats:
        """Subtract each position's mean over the candidates that the engine listed."""
        total = np.where(self._listed, values, 0).sum(axis=1, keepdims=True)
        return np.where(self._listed, values - total / np.maximum(self._listed.sum(axis=1, keepdims=True), 1), 0)

    def attempt(self, fault: SimulatedFault, size: float | None = None) -> FaultFit:
        """Simulate a fault at one size, and return how well it fits."""
        size = (fault.size or 0) if size is None else size
        return self._fit(fault, size, self._effect(fault, size))

    def best_share(self, fit: FaultFit) -> float:
        """Return the share of the whole error that the fault could account for at its best size, if it were linear."""
        known = np.isfinite(fit.effect[:, 0])
        observed, effect = self.observed[known], fit.effect[known]
        left = ((observed - effect) ** 2).sum()
        if fit.fault.size is not None and not self._is_gross:
            left = (observed**2).sum() - (observed * effect).sum() ** 2 / max((effect**2).sum(), 1e-30)
        return float(1 - left / max((observed**2).sum(), 1e-30))

    def refined(self, fit: FaultFit) -> FaultFit:
        """Return the best fit that the secant method finds for the fault's size."""
        best, last_size, last_effect, stalls = fit, 0.0, np.zeros_like(fit.effect), 0
        for _ in range(_STEPS if fit.fault.size is not None else 0):
            slope = (fit.effect - last_effect) / (fit.size - last_size or 1)
            rest = self.observed - fit.effect
            kept = self._kept(rest)
            step = (rest * slope)[kept].sum() / max((slope[kept] ** 2).sum(), 1e-30)
            size = float(np.clip(fit.size + step, *fit.fault.sizes))
            expected = self._fit(fit.fault, size, fit.effect + (size - fit.size) * slope).after
            if stalls == 2 or best.after < min(FAR_BELOW_NOISE, best.before / 300):
                break
            if expected > _LEAST_PROGRESS * fit.after:
                if last_size or best.is_whole:
                    break
                # The slope from no fault at all says little of a large one, so a nearby size gives a better slope.
                size = float(np.clip(_NEARBY * fit.size, *fit.fault.sizes))
            last_size, last_effect, fit = fit.size, fit.effect, self.attempt(fit.fault, size)
            stalls += fit.after > _LEAST_PROGRESS * best.after
            best = min(best, fit, key=lambda each: each.after)
        return best

    def with_own_noise(self, fit: FaultFit) -> FaultFit:
        """Return the fit against the noise of the faulty reference, which a large fault can raise.

        For a dtype whose noise nobody has measured, weights of that many bits stand in for it.
        """
        target, dtype = self._run.target, evident_dtype(self._run)
        if fit.is_whole or dtype == "float32" or fit.fault.is_rounding:
            return fit
        if dtype in SIXTEEN_BIT and (fit.after < fit.before / 2 or (dtype != target.dtype and fit.share > 0)):
            with self._reference.computing_in(dtype):
                rounded, noise = self._effect(fit.fault, fit.size, whole=True), f"the noise of {dtype} with that fault"
        elif dtype not in SIXTEEN_BIT and not target.is_quantized and self._shows_through_quantization(fit):
            bits = next((int(digit) for digit in dtype if digit in "234568"), 4)
            with applied(rounded_everywhere(self.model, partial(to_integers, bits))):
                rounded, noise = self._effect(fit.fault, fit.size, whole=True), f"the error of {bits}-bit weights"
        else:
            return fit
        difference = rounded - fit.effect
        level = self._level(difference, self._kept(difference))
        return replace(self._fit(fit.fault, fit.size, fit.effect, level), noise=noise) if level > 1 else fit

    def _shows_through_quantization(self, fit: FaultFit) -> bool:
        """Rounded weights act a little like a rescaled block or flatter logits, so those must remove more."""
        most = 1 / 2 if fit.fault.name in ("layer", "logit-scale", "weights") else _THROUGH_QUANTIZATION
        return fit.after < most * fit.before and fit.z >= _SURE_Z

    def _fit(self, fault: SimulatedFault, size: float, effect: Floats, level: float = 1) -> FaultFit:
        observed, rest = self.observed / level, (self.observed - effect) / level
        kept = self._kept(rest)
        before, after = self._level(observed, kept), self._level(rest, kept)
        gains = (observed[kept] ** 2 - rest[kept] ** 2).sum(axis=1)
        # A gain at very few positions can be chance, and merely flattening the logits halves a gross error.
        z = float(gains.sum() / max(np.linalg.norm(gains), 1e-30))
        is_significant = z >= (_LEAST_Z if before > self._limit(kept) else _SURE_Z)
        is_sure = after < before / 3 or (
            not self._is_gross and (is_significant or self._matches_where_it_acts(observed, rest))
        )
        failed = kept & self._failed
        is_whole = after <= before * (_ROUNDING_REST if fault.is_rounding else _FLOAT32_REST) or (
            is_sure
            and accounts_for(before, after, self._limit(kept))
            and explained(self._level(observed, failed), self._level(rest, failed)) >= _OF_FAILURE
            and all(self._level(rest, each) <= _ONE_PROMPT * self._limit(each) for each in self._by_prompt(kept))
        )
        share = explained(before, after) if is_sure else 0
        return FaultFit(fault, size, effect, before, after, int(kept.sum()), z, share, is_whole and after < before)

    def _matches_where_it_acts(self, observed: Floats, rest: Floats) -> bool:
        """Return whether a fault gives the error at the few positions that it moves, as a wrong window's edge does.

        In a mixture, any slight fault could do so by flipping the same ties as the engine's rounding.
        """
        moved = np.nan_to_num((observed - rest) ** 2).mean(axis=1) > _CLEAR_EFFECT**2
        is_enough = self._listed[moved].sum() >= _FEWEST_CANDIDATES and not self._may_flip
        return bool(is_enough and self._level(rest, moved) < self._level(observed, moved) / 3)

    def _kept(self, rest: Floats) -> Mask:
        """Return the positions that were simulated, without those that another expert could explain."""
        squares = (rest**2).sum(axis=1)
        known = np.isfinite(squares)
        return np.asarray(squares <= np.quantile(squares[known], 1 - _FLIPPED * self._may_flip, method="higher"))

    def _by_prompt(self, kept: Mask) -> Iterator[Mask]:
        return (kept & (self._prompts == index) for index in self._sequences)

    def _level(self, errors: Floats, where: Mask) -> float:
        freedom = np.maximum(self._listed[where].sum(axis=1) - 1, 0).sum()
        return drift_of(errors[where]) * float(np.sqrt(errors[where].size / max(freedom, 1)))

    def _limit(self, where: Mask) -> float:
        return ratio_limit(self._run.noise, int(where.sum()))

    def _effect(self, fault: SimulatedFault, size: float, *, whole: bool = False) -> Floats:
        """Return how the fault moves the candidates. With `whole`, no layer's output is reused from an earlier pass."""
        values, known = self._base.copy(), np.zeros(len(self._base), bool)
        for replay, change in self._passes(fault, size):
            rows = np.searchsorted(self.replay.lines, replay.lines)
            change = ModelChange(change.edits) if whole else change
            values[rows], known[rows] = (replay.logprobs if self._is_gross or whole else replay.logits)(change), True
            self.tokens_replayed += sum(batch.ids.numel() for batch in replay.batches)
        return np.where(known[:, None], self.in_noise_units(values - self._base), np.nan)

    def _passes(self, fault: SimulatedFault, size: float) -> Iterator[tuple[Replay, ModelChange]]:
        run, prompts = self._run, self._run.oracle.golden.prompts
        if fault.by_request:
            for index, sequence in self._sequences.items():
                starts = [at for at in (0, *run.outputs[index].restarts) if at < len(sequence.lines)]
                for start, stop in list(pairwise([*starts, len(sequence.lines)]))[: self._requests]:
                    prefilled = len(prompts[index].prompt_ids) + start
                    request = ForcedSequence(sequence.ids[: prefilled + stop - start - 1], sequence.lines[start:stop])
                    yield Replay(self.model, self._candidates, [request]), fault.by_request(prefilled)
        elif fault.prompt:
            sequences = [sequence_to_simulate(run, at, fault.prompt(prompts[at].prompt_ids)) for at in self._sequences]
            yield Replay(self.model, self._candidates, sequences), fault.change(size)
        else:
            yield self.replay, fault.change(size)
