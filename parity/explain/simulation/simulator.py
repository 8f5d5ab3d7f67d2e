"""Applying a fault to the reference, to measure how much of an engine's error it accounts for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from parity.explain.causes import Cause, Name
from parity.explain.recorded_run import RecordedRun, explained
from parity.reference.patching import ModelChange
from parity.reference.replay import Replay, select_sequences, sequence_of
from parity.schema.oracle import Floats
from parity.schema.trace import NO_TOKEN

_STEPS = 4
_SETTLED = 0.02
_LONGEST = 48
_GROSS_ERROR = 0.3


@dataclass(frozen=True, slots=True)
class SimulatedFault:
    name: Name
    words: Callable[[float], str]
    """What is wrong, given the size."""
    change: Callable[[float], ModelChange] = lambda _: ModelChange()
    prompt: Callable[[list[int]], list[int]] | None = None
    size: float | None = None
    """Where a search for the size begins. Zero is no fault. None for a fault that has no size."""
    sizes: tuple[float, float] = (-1.0, 1e6)
    where: str | None = None


@dataclass(frozen=True, slots=True)
class FaultFit:
    """How well a simulated fault of one size matches the engine's error."""

    fault: SimulatedFault
    size: float
    before: float
    after: float
    """The error as a multiple of the noise, once the reference has the fault too."""
    z: float
    effect: Floats
    is_gross: bool

    @property
    def share(self) -> float:
        """The share of the error that the fault accounts for."""
        if self.is_gross:
            # Merely making every token equally likely can remove half of such an error.
            return 1 - (self.after / self.before) ** 2 if self.after < self.before / 3 else 0
        return explained(self.before, self.after) if self.z >= 2 or self.after < self.before / 3 else 0

    @property
    def is_convincing(self) -> bool:
        """Whether no other fault could do much better, allowing for the noise of a grossly wrong model."""
        if self.is_gross:
            return self.after < self.before / 5
        return self.share >= 0.9 and self.after <= max(1.1, self.before / 20)

    @property
    def cause(self) -> Cause:
        evidence = (
            f"giving the reference that fault takes the error from {self.before:.3g} times the noise "
            f"to {self.after:.2g}, over {len(self.effect)} positions"
        )
        return Cause(self.fault.name, self.fault.words(self.size), evidence, self.fault.where)


class FaultSimulator:
    """Compares faults with a run on the engine's own candidates, so that a large fault drops none of them."""

    def __init__(self, run: RecordedRun, model: Any, tokens: int) -> None:
        self.model, self._oracle = model, run.oracle
        self._candidates = run.oracle.top_ids.copy()
        logprobs, listed = np.zeros(self._candidates.shape), np.zeros(self._candidates.shape, bool)
        self._lengths = {}
        for index, span in run.errors.spans.items():
            output, lines = run.outputs[index].head(span.stop - span.start), run.errors.lines[span]
            width = min(output.top_ids.shape[1], run.oracle.top_ids.shape[1])
            ids, values = output.top_ids[:, :width], output.top_logprobs[:, :width]
            good = (ids > NO_TOKEN) & (ids < (run.oracle.golden.vocab_size or 0)) & (np.abs(values) < 1000)
            self._candidates[lines, :width], logprobs[lines, :width] = np.where(good, ids, 0), np.where(good, values, 0)
            listed[lines, :width] = good
            self._lengths[index] = min(len(lines), _LONGEST)
        sequences = {index: sequence_of(run.oracle, index, length) for index, length in self._lengths.items()}
        worth = np.zeros(len(listed))
        worth[run.errors.lines] = np.nan_to_num(run.ratios)
        chosen = select_sequences(sequences.values(), tokens, worth)
        self._lengths = {index: self._lengths[index] for index, each in sequences.items() if each in chosen}
        self.replay = Replay(model, self._candidates, chosen)
        lines = self.replay.lines
        self._listed, self.spread = listed[lines], run.noise.spread[lines, None]
        self._base, self._is_gross = self.replay.unchanged(), False
        self.observed = self.in_noise_units(logprobs[lines] - self._base)
        # A grossly wrong engine's candidates are about level for it and far apart for the reference, so whatever
        # flattens the logits would seem to help. Whole log-probabilities also ask that they be the likely ones.
        own = self.in_noise_units(self._base)
        if (self.observed * own).sum() < -_GROSS_ERROR * (own**2).sum():
            self._base, self._is_gross = self.replay.logprobs(), True
            self.observed = self.in_noise_units(logprobs[lines] - self._base)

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
        effect = self.in_noise_units(self._effect(fault, size))
        before, after = (self.observed**2).sum(axis=1), ((self.observed - effect) ** 2).sum(axis=1)
        freedom = max(np.maximum(self._listed.sum(axis=1) - 1, 0).sum(), 1)
        z = (before - after).sum() / max(np.linalg.norm(before - after), 1e-30)
        return FaultFit(
            fault, size, np.sqrt(before.sum() / freedom), np.sqrt(after.sum() / freedom), z, effect, self._is_gross
        )

    def best_share(self, fit: FaultFit) -> float:
        """Return the share of the error that the fault could account for at its best size, if it were linear."""
        left = ((self.observed - fit.effect) ** 2).sum()
        if fit.fault.size is not None:
            left = (self.observed**2).sum() - (self.observed * fit.effect).sum() ** 2 / max(
                (fit.effect**2).sum(), 1e-30
            )
        return float(1 - left / max((self.observed**2).sum(), 1e-30))

    def refined(self, fit: FaultFit) -> FaultFit:
        """Return the best fit that the secant method finds for the fault's size."""
        best, last_size, last_effect = fit, 0.0, np.zeros_like(fit.effect)
        for _ in range(_STEPS if fit.fault.size is not None else 0):
            slope = (fit.effect - last_effect) / (fit.size - last_size or 1)
            step = ((self.observed - fit.effect) * slope).sum() / max((slope**2).sum(), 1e-30)
            size = float(np.clip(fit.size + step, *fit.fault.sizes))
            if abs(size - fit.size) <= _SETTLED * min(abs(fit.size), abs(1 + fit.size) + _SETTLED):
                break
            last_size, last_effect, fit = fit.size, fit.effect, self.attempt(fit.fault, size)
            best = min(best, fit, key=lambda each: each.after)
        return best

    def _effect(self, fault: SimulatedFault, size: float) -> Floats:
        replay, prompts = self.replay, self._oracle.golden.prompts
        if fault.prompt:
            sequences = [
                sequence_of(self._oracle, index, length, fault.prompt(prompts[index].prompt_ids))
                for index, length in self._lengths.items()
            ]
            replay = Replay(self.model, self._candidates, sequences)
        return (replay.logprobs if self._is_gross else replay.logits)(fault.change(size)) - self._base
