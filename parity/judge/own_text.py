"""The checks of an engine that gives only IDs, on the reference's scores of the text that the engine wrote."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from parity.judge.drift import Mask
from parity.judge.fingerprints import ROPE_THETA, describe
from parity.judge.flips import Margins
from parity.judge.limits import Bounds, bounds_of, gate_of
from parity.judge.noise import centre, drift_of, long_sums
from parity.judge.scorecard import Place, Scorecard
from parity.schema.changes import first_difference
from parity.schema.oracle import QUANTIZED, Floats, Ints, Oracle
from parity.schema.row import Target
from parity.schema.scores import Scores
from parity.schema.trace import Trace

OWN_TEXT_CHECKS = ("own-gap", "mean-gap", "direction")
REPETITION = "repetition-penalty"
DIRECTION_Z = 4.5
"""A case is held to four directions, so chance alone gets there about once in 40,000 runs."""
_LEAST_SIZE, _OWN_BIAS = 0.2, 2
_SHRINK = 0.4
"""A position's variance rests on one run, so this share of it is taken from the mean over its case."""
_AGREEMENT = 0.25
"""The scores and the oracle may differ by this share of the noise."""


def can_score(oracle: Oracle, target: Target) -> bool:
    """Return whether this target's limits come from measured noise, which the checks of its own text need."""
    if oracle.golden.origin == "trusted":  # such a row exists because no float32 reference can run
        return False
    bounds = bounds_of(target, oracle) if gate_of(target, oracle) == "calibrated" else None
    return bool(bounds and bounds.measured and not bounds.own.gap)


class Direction(NamedTuple):
    """How far a case's flips follow one known fault."""

    name: str
    z: float
    change: float
    """The size of the fault that would make them, in the units of its slope."""

    @property
    def text(self) -> str:
        if self.name != REPETITION:
            return describe(self.name, math.expm1(min(self.change, 9)) if self.name == ROPE_THETA else self.change)
        return "a repetition penalty is applied"


@dataclass(frozen=True)
class ScoredCase:
    """One case's scored positions, in multiples of the noise at each. A repeated prefix counts once."""

    name: str
    margins: Margins
    ranks: Ints
    """The chosen token's place among the candidates."""
    effects: dict[str, Floats]
    """By the name of a known fault, how far a change of 100% moves the candidates."""
    rounding: Floats
    """The reference's own errors."""

    def direction(self, name: str, ranks: Ints) -> tuple[Direction, bool]:
        """Return how far these choices follow a fault, and whether that is more than rounding itself can do."""
        effects = self.effects[name]
        z, change = self.margins.direction(ranks, effects)
        strength = max(drift_of(effects), 1e-12)
        # A value that is rounded once and used at every position, such as a weight, gives noise a slight direction.
        chance = max(_LEAST_SIZE, _OWN_BIAS * abs(float((self.rounding * effects).mean())) / strength)
        # A correct engine does favour the tokens that it has chosen before, since the same rounding chooses them again.
        size = change if name == REPETITION else abs(change)
        return Direction(name, z, change), size * strength > chance

    def level_without(self, found: Direction) -> float:
        """Return the noise that the flips show once a fault is allowed for, at about the size that was found."""
        return self.margins.level_beside(self.ranks, found.change * self.effects[found.name])

    def directions(self) -> list[Direction]:
        """Return the directions that are larger than rounding's own, clearest first."""
        found = (self.direction(name, self.ranks) for name in self.effects)
        return sorted((direction for direction, counts in found if counts), key=lambda each: -abs(each.z))


@dataclass(frozen=True)
class OwnText:
    """An engine's own text with the reference's scores. Arrays have a line for each token."""

    oracle: Oracle
    scores: Scores
    bounds: Bounds
    dtype: str

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Each prompt's lines."""
        texts = self.scores.texts
        ends = np.cumsum([len(ids) for ids in texts.values()]).tolist()
        return {index: slice(end - len(ids), end) for (index, ids), end in zip(texts.items(), ends, strict=True)}

    @cached_property
    def _is_chosen(self) -> Mask:
        chosen = np.array([token for ids in self.scores.texts.values() for token in ids])
        return np.asarray(self.scores.top_ids == chosen[:, None])

    @cached_property
    def ranks(self) -> Ints:
        return np.asarray(self._is_chosen.argmax(axis=1))

    @cached_property
    def gaps(self) -> Floats:
        """How far each chosen token is below the reference's best, in nats."""
        return np.asarray(-self.scores.top_logits[np.arange(len(self.ranks)), self.ranks])

    @cached_property
    def _case_lines(self) -> dict[str, Mask]:
        names = [self.oracle.golden.prompts[index].case for index, ids in self.scores.texts.items() for _ in ids]
        return {name: np.array(names) == name for name in dict.fromkeys(names)}

    @cached_property
    def spread(self) -> Floats:
        """The error to expect at each position. The scores give its shape, and the oracle its level in each case."""
        prompts, texts = self.oracle.golden.prompts, self.scores.texts
        spread: Floats = np.ones(len(self.ranks))
        if self.dtype == "float16" and QUANTIZED not in self.oracle.noise:
            spread = long_sums(
                np.concatenate([len(prompts[at].prompt_ids) + np.arange(len(texts[at])) for at in texts])
            )
        for name, lines in self._case_lines.items():
            variances = np.nan_to_num(self.scores.errors[lines].var(axis=1), posinf=0)
            spread[lines] *= np.sqrt((1 - _SHRINK) * variances / max(variances.mean(), 1e-30) + _SHRINK)
            golden = [self.bounds.noise.spread[self.oracle.spans[at]] for at in texts if prompts[at].case == name]
            spread[lines] *= drift_of(np.concatenate(golden)) / drift_of(spread[lines])
        return spread

    @cached_property
    def cases(self) -> list[ScoredCase]:
        slopes = self.scores.slopes | {REPETITION: -self._has_occurred()}
        cases, is_new = [], self._is_new()
        for name, lines in self._case_lines.items():
            spread = self.spread[where := lines & is_new, None]
            effects: dict[str, Floats] = {fault: centre(slope[where]) / spread for fault, slope in slopes.items()}
            rounding = np.nan_to_num(self.scores.errors[where], posinf=0, neginf=0) / spread
            margins = Margins(-self.scores.top_logits[where] / spread, self.scores.top_ids[where])
            cases.append(
                ScoredCase(name, margins, self.ranks[where], effects, rounding / max(drift_of(rounding), 1e-9))
            )
        return cases

    def _has_occurred(self) -> Floats:
        """Return 1 for each candidate that is in the prompt or in the text so far, which a penalty lowers."""
        occurred = np.zeros(self.scores.top_ids.shape)
        for index, span in self.spans.items():
            seen = set(self.oracle.golden.prompts[index].prompt_ids)
            for line, token in enumerate(self.scores.texts[index], span.start):
                occurred[line] = [candidate in seen for candidate in self.scores.top_ids[line].tolist()]
                seen.add(token)
        return occurred

    def _is_new(self) -> Mask:
        """An engine flips the same tie each time that it meets it, so only the first time is evidence."""
        prefixes: dict[tuple[object, ...], int] = {}
        is_new = []
        for index, ids in self.scores.texts.items():
            prompt = self.oracle.golden.prompts[index]
            prefix = prefixes.setdefault((prompt.case, *prompt.prompt_ids), len(prefixes))
            for token in ids:
                is_new.append((prefix, token) not in prefixes)
                prefix = prefixes.setdefault((prefix, token), len(prefixes))
        return np.array(is_new)

    def why_unusable(self, trace: Trace) -> str | None:
        """Return why these scores cannot stand for this run, if that is so."""
        scores, errors = self.scores, []
        answered = {index for index, output in trace.outputs.items() if output.ids}
        if scores.texts.keys() != answered or not self._is_chosen.any(axis=1).all():
            return "the scores do not cover the engine's tokens."
        if not all(np.isfinite(each).all() for each in (scores.top_logits, *scores.slopes.values())):
            return "the reference computed NaN or infinity on the engine's text."
        for index, ids in scores.texts.items():
            expected = self.oracle.golden.prompts[index].ids
            shared = min(first_difference(expected, ids) + 1, len(ids), len(expected))
            if ids[:shared] != trace.outputs[index].ids[:shared]:
                return "the scores are those of another text than the engine's."
            golden = self.oracle.top_logprobs[self.oracle.spans[index]][:shared]
            errors.append(scores.top_logits[self.spans[index]][:shared, 1] - (golden[:, 1] - golden[:, 0]))
        if (error := drift_of(np.concatenate(errors))) > _AGREEMENT * self.bounds.noise.level:
            return (
                f"the reference that scored the engine's text is {error:.2g} nats from the oracle. "
                "`parity explain` checks the golden against the reference."
            )
        return None


def check_own_text(card: Scorecard, own: OwnText) -> None:
    """Check each token's gap, each case's mean gap, and the direction of each case's flips."""
    bounds, failed = own.bounds, {problem.prompt for problem in card.problems if problem.code == "gap"}
    limits = bounds.gap * own.spread / bounds.noise.level
    for prompt, span in own.spans.items():
        if prompt not in failed:
            at = int((own.gaps[span] / limits[span]).argmax())
            message = "in the engine's own text, the chosen token is {} below the reference's best"
            card.check("own-gap", own.gaps[span][at], limits[span][at], card.place(prompt, at), message)
    for case in own.cases:
        message = "on average, the chosen tokens are {} times the noise below the reference's best"
        card.check(
            "mean-gap", case.margins.mean_gap(case.ranks), case.margins.mean_gap_limit, Place(case.name), message
        )
        for found in case.directions()[:1]:
            message = f"the near-ties flip as if {found.text}, with z = {{}}"
            card.check("direction", abs(found.z), DIRECTION_Z, Place(case.name), message)
