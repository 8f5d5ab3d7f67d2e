"""Faults planted in a run's own outputs. A gate counts only if it catches them.

A control keeps the run's judged positions, its number of log-probabilities at each, and its rounding, and is held to
the same limits.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.judge.checks import check_drift, check_fingerprints, check_limits, judged_matches
from parity.judge.confidence import best_spread, has_few, normalized
from parity.judge.coverage import LEAST_OF_RUN, how_to_judge_more
from parity.judge.drift import Errors, Mask, errors_at
from parity.judge.fingerprints import INT8, LOGIT_SCALE, ROPE_THETA, slopes_at
from parity.judge.limits import Bounds
from parity.judge.routing import allow_for_flips
from parity.judge.scorecard import Scorecard, by_case
from parity.schema.judgement import CaughtFault, Problem, PromptResult
from parity.schema.oracle import Floats, Ints, Oracle
from parity.schema.row import Limits, Target
from parity.schema.trace import NO_TOKEN, Output

BLOCK, NORM_EPSILON = "block", "norm-epsilon"
# Each fault in words, and the largest change for which its fingerprint is trusted. Theta's is a logarithm.
GRADED = {
    ROPE_THETA: ("RoPE theta", math.log(1.9)),
    BLOCK: ("any one block", 0.5),
    "attention-scale": ("the attention scale", 0.5),
    LOGIT_SCALE: ("the logit scale", 0.5),
    NORM_EPSILON: ("the norms' epsilon", 9.0),
}
_MARGIN = 1.5
"""A real fault rounds differently and is not quite linear, so the size stated is this multiple of the size caught."""
_MARGIN_FOR_FEW = 3
"""The best log-probability also moves with the tokens outside the oracle's list, which no fingerprint records."""
_STEP = 1.4
_FIRST_TRY = 0.25
"""The search starts at a fault that is this share of the noise."""
_HARDEST_BLOCKS = 2


@dataclass(frozen=True)
class Controls:
    oracle: Oracle
    errors: Errors
    bounds: Bounds
    tokens_may_differ: bool

    def missed(self, results: list[PromptResult], target: Target) -> str | None:
        """Return why the run is inconclusive, if grossly wrong output would have passed."""
        count, remedy = len(self.errors.lines), self._remedy(target)
        problems = self._problems(self._unrelated(np.ones(count, bool)))
        cases, prompts = {each.case for each in problems}, {each.prompt for each in problems}
        for case in by_case(self.oracle, self.errors):
            if case not in cases:
                return f"unrelated tokens at every position of case {case} would also have passed. {remedy}"
        if not self._problems(self._unrelated(np.arange(count) % 2 == 0)):
            return f"an unrelated token at every other position would also have passed. {remedy}"
        for result in results:
            if result.judged < LEAST_OF_RUN * result.positions and result.index not in prompts:
                return (
                    f"only {result.judged} of the {result.positions} positions of prompt {result.index} were judged, "
                    f"and unrelated tokens there would also have passed. {how_to_judge_more(target)}"
                )
        return None

    def wrong_tokens(self) -> list[CaughtFault]:
        """Return what the choice of tokens alone shows, for a run that `missed` nothing."""
        caught = [CaughtFault("unrelated-tokens", "unrelated tokens throughout a case")]
        second = self.oracle.top_ids[self.errors.lines, min(1, self.oracle.top_ids.shape[1] - 1)]
        if self._problems(Output.of(second.tolist())):
            caught.append(CaughtFault("second-best", "the second-best token at every position"))
        return caught

    def graded(self) -> list[CaughtFault]:
        """Return each known fault that would have been caught in either direction, with a size that is enough."""
        if not self.errors.seen[self._fingerprints[2]].any():
            return []
        names, caught = self._fingerprints[0], []
        margin = _MARGIN_FOR_FEW if has_few(self.errors).mean() > 0.5 else _MARGIN
        for fault, (what, largest) in GRADED.items():
            numbers = self._hardest_blocks() if fault == BLOCK else [names.index(fault)] if fault in names else []
            size = 0.0
            for number in numbers:
                size = self._least_caught(number, size, largest / margin)
            if 0 < size < math.inf:
                caught.append(stated(fault, what, margin * size))
        return caught

    @property
    def _by_direction(self) -> bool:
        """Whether the gate looks for fingerprints, which show a fault that is smaller than the noise."""
        return self.tokens_may_differ and self.bounds.uses_fingerprints

    def _remedy(self, target: Target) -> str:
        if target.limits != Limits():
            return "Tighten the target's `limits`."
        more = "tokens" if self.errors.listed.min() >= self.errors.seen.shape[1] else "log-probabilities or tokens"
        return f"This model is too noisy in {target.dtype} for so little evidence. Judge more {more}, or use float32."

    def _judged(self, output: Output) -> Errors:
        errors = errors_at(self.oracle, self.errors.prompts, self.errors.positions, output)
        return allow_for_flips(self.oracle, errors, self.bounds)

    def _problems(self, output: Output) -> list[Problem]:
        """Limits that were set by hand must catch a control themselves, without the count of other tokens."""
        card = check_limits(self.oracle, self._judged(output), self.bounds, tokens_may_differ=True)
        by_hand = self.bounds.own.drift or self.bounds.own.gap
        return [problem for problem in card.problems if not (by_hand and problem.code == "choices")]

    def _unrelated(self, where: Mask) -> Output:
        """Return the run's output with tokens that the oracle never lists at these positions."""
        output, unlisted = self.errors.output, int(self.oracle.top_ids.max()) + 1
        replaced = where[:, None] & (output.top_ids != NO_TOKEN)
        top_ids = np.where(replaced, unlisted + np.arange(output.top_ids.shape[1]), output.top_ids)
        return Output(np.where(where, unlisted, output.ids).tolist(), top_ids, output.top_logprobs)

    @cached_property
    def _fingerprints(self) -> tuple[list[str], Floats, Mask]:
        """Their names, how each moves the log-probabilities, and the judged positions that they cover."""
        names, slopes, covered = slopes_at(self.oracle, self.errors, self.errors.listed > 0)
        return names, normalized(names, slopes, self.oracle.top_logprobs[self.errors.lines[covered]]), covered

    @cached_property
    def _strengths(self) -> Floats:
        """For each fingerprint, how far a change of 100% moves what the engine listed, as a multiple of the noise."""
        _, slopes, covered = self._fingerprints
        lines, noise = self.errors.lines[covered], self.bounds.noise
        few = has_few(self.errors)[covered]
        best = slopes[:, :, 0] / best_spread(self.oracle, noise, lines)
        moved = np.where(few, best**2, slopes.var(axis=2) / noise.spread[lines] ** 2)
        return np.asarray(np.maximum(np.sqrt(moved.mean(axis=1)), 1e-12))

    def _hardest_blocks(self) -> list[int]:
        """Return the blocks that move the output least, and those whose direction rounding has most of."""
        names, _, covered = self._fingerprints
        blocks = [number for number, name in enumerate(names) if name not in (*GRADED, INT8)]
        found = judged_matches(self.oracle, self.errors, self.bounds.noise, covered, quantized=False)
        bars = {match.name: match.chance + match.size for match in found}
        weakest = sorted(blocks, key=lambda number: self._strengths[number])
        hidden = sorted(blocks, key=lambda number: self._strengths[number] / bars[names[number]])
        return list(dict.fromkeys([*hidden[:_HARDEST_BLOCKS], *weakest[:1]]))

    def _least_caught(self, number: int, least: float, largest: float) -> float:
        """Return a size from `least` upward at which a fingerprint is caught with both signs, or else infinity."""
        first = _FIRST_TRY if self._by_direction else 1
        size = max(least, first / float(self._strengths[number]))
        for sign in (1, -1):
            while size <= largest and not self._is_caught(number, sign * size):
                size *= _STEP
        return size if size <= largest else math.inf

    @cached_property
    def _columns(self) -> tuple[Ints, Mask]:
        """Where each of the engine's candidates is in the oracle's list, and whether it is there at all."""
        covered = self._fingerprints[2]
        same = self.errors.output.top_ids[covered, :, None] == self.oracle.top_ids[self.errors.lines[covered], None]
        return same.argmax(axis=2), np.asarray(same.any(axis=2))

    def _is_caught(self, number: int, change: float) -> bool:
        """Only the checks that grow steadily with a fault count, so that no size rests on luck."""
        (_, slopes, covered), (columns, known), output = self._fingerprints, self._columns, self.errors.output
        slope, logprobs = slopes[number], output.top_logprobs.copy()
        logprobs[covered] += change * np.where(known, np.take_along_axis(slope, columns, 1), slope.mean(1)[:, None])
        errors, card = self._judged(Output(output.ids, output.top_ids, logprobs)), Scorecard(self.oracle)
        if not (self.bounds.measured and self._by_direction):
            check_drift(card, errors, self.bounds)
        if self._by_direction and not card.problems:
            check_fingerprints(card, errors, self.bounds)
        return bool(card.problems)


def stated(fault: str, what: str, size: float) -> CaughtFault:
    """Round the size up to two digits. An epsilon cannot be more than 100% too low, so a large one is a factor."""
    size = math.expm1(size) if fault == ROPE_THETA else size
    if size >= 1:
        factor = math.ceil(1 + size)
        return CaughtFault(fault, f"{what} {factor} times too high", factor - 1.0)
    step = 10.0 ** (math.floor(math.log10(size)) - 1)
    size = float(f"{math.ceil(size / step) * step:.2g}")
    percent = np.format_float_positional(100 * size, precision=2, fractional=False, trim="-")
    return CaughtFault(fault, f"{what} off by {percent}%", size)
