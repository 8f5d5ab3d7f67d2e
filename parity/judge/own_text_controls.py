"""Faults planted in the scores of an engine's own text, to learn what its checks could have caught.

A control keeps the run's positions and margins. It chooses each token again, with the fault and with random noise as
large as the engine's own.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.judge.controls import GRADED, stated
from parity.judge.fingerprints import ROPE_THETA
from parity.judge.noise import drift_of
from parity.judge.own_text import DIRECTION_Z, REPETITION, OwnText, ScoredCase
from parity.schema.judgement import CaughtFault, PromptResult
from parity.schema.oracle import Floats, Ints
from parity.schema.row import Target

NOISE = "noise"
_DRAWS = 4
_MARGIN = 1.25
"""A real fault is not quite linear, so the size stated is this multiple of the size that every draw catches."""
_FIRST_TRY, _STEP, _LAST_TRY = 0.3, 1.2, 12
"""The search for a size, in multiples of the noise."""
_WANTED_THETA = math.log(1.3)


@dataclass(frozen=True)
class OwnTextControls:
    own: OwnText

    def missed(self, results: list[PromptResult], target: Target) -> str | None:
        """Return why the run is inconclusive, if grossly wrong output would have passed."""
        gap_limit = self.own.bounds.gap / self.own.bounds.noise.level
        for case in self.own.cases:
            below = case.margins.below
            ranks = np.where(np.arange(len(below)) % 2, case.ranks, below.shape[1] - 1)
            if below[::2, -1].max() <= gap_limit and not _fails_mean_gap(case, ranks):
                return (
                    f"an unrelated token at every other position of case {case.name} would also have passed. "
                    f"This model is too noisy in {target.dtype} for so little evidence. "
                    "Judge more tokens, or use float32."
                )
        return None

    def wrong_tokens(self) -> list[CaughtFault]:
        """Return what a run that `missed` nothing shows at the least."""
        return [CaughtFault("unrelated-tokens", "unrelated tokens throughout a case")]

    def graded(self) -> list[CaughtFault]:
        """Return each known fault that would have been caught, with a size that is enough."""
        caught = []
        for name, size in self._sizes.items():
            if name in GRADED and size <= GRADED[name][1]:
                caught.append(stated(name, GRADED[name][0], size))
            elif name in (REPETITION, NOISE) and size < math.inf:
                step = 10.0 ** (math.floor(math.log10(size)) - 1)
                size = float(f"{math.ceil(size / step) * step:.2g}")
                text = f"a penalty of {size:g} nats on repeated tokens"
                caught.append(CaughtFault(name, text if name == REPETITION else f"{size:g} times the noise", size))
        return caught

    def sharper(self) -> str:
        """Say how many tokens a sharper verdict would need. The size that is caught falls as their square root."""
        tokens, theta = len(self._case.ranks), self._sizes.get(ROPE_THETA, math.inf)
        growth, fault = 4.0, "faults of half the size"
        if 1.1 * _WANTED_THETA < theta < math.inf:
            growth, fault = (theta / _WANTED_THETA) ** 2, "RoPE theta off by 30%"
        return f"to catch {fault}, judge about {float(f'{growth * tokens:.2g}'):,.0f} tokens in one case"

    @cached_property
    def _case(self) -> ScoredCase:
        """A fault of the whole model shows best in the largest case."""
        return max(self.own.cases, key=lambda case: len(case.ranks))

    @cached_property
    def _noise(self) -> Floats:
        return np.random.default_rng(0).standard_normal((_DRAWS, *self._case.margins.below.shape))

    @cached_property
    def _level(self) -> float:
        return self._case.margins.level(self._case.ranks)

    @cached_property
    def _sizes(self) -> dict[str, float]:
        """For each fault, a size that is caught in every draw, or else infinity."""
        sizes = {}
        strengths = {name: drift_of(effects) for name, effects in self._case.effects.items()} | {NOISE: 1.0}
        for name, strength in strengths.items():
            size = _FIRST_TRY if strength > 1e-9 else math.inf
            while size <= _LAST_TRY and not self._is_caught(name, size / strength):
                size *= _STEP
            sizes[name] = _MARGIN * size / strength if size <= _LAST_TRY else math.inf
        return sizes

    def _is_caught(self, name: str, size: float) -> bool:
        case, below = self._case, self._case.margins.below
        if name == NOISE:
            return all(_fails_mean_gap(case, (size * noise - below).argmax(axis=1)) for noise in self._noise)
        for noise in self._noise:
            for change in (size,) if name == REPETITION else (size, -size):
                ranks = (self._level * noise + change * case.effects[name] - below).argmax(axis=1)
                found, counts = case.direction(name, ranks)
                if not (counts and abs(found.z) > DIRECTION_Z) and not _fails_mean_gap(case, ranks):
                    return False
        return True


def _fails_mean_gap(case: ScoredCase, ranks: Ints) -> bool:
    return case.margins.mean_gap(ranks) > case.margins.mean_gap_limit
