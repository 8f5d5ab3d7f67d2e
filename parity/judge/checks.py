"""The checks of an engine's output against the reference, one case at a time.

A case's false-alarm budget has four equal parts. Two go to the direction of the error, one to its size in the
log-probabilities, and one to the chosen tokens.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.judge.constants import FLOAT32_HEADROOM, FROM_DRIFT, PAGE, STRETCH
from parity.judge.divergence import TIE, candidates
from parity.judge.drift import Errors, Mask
from parity.judge.fingerprints import Match, deviations_for, evidence_of, matches
from parity.judge.known_faults import INT8
from parity.judge.limits import Bounds
from parity.judge.noise import drift_of
from parity.judge.readings import Candidates, Choices, Confidence, Reading
from parity.judge.scorecard import Place, Scorecard, by_case, first_copies, lengths_of
from parity.judge.sizes import SizeEvidence, runner_up_evidence
from parity.store.records.judgement import Problem
from parity.store.records.oracle import Floats, Ints, Oracle
from parity.store.records.trace import Output

_DIRECTION, _LOGPROBS, _TOKENS = 1 / 2, 1 / 4, 1 / 4
_GROUPS = 5
"""The size of the error is judged in the case, at its first tokens, at its blocks' edges, by prompt and by stretch."""


@dataclass(frozen=True)
class Sample:
    """An engine's errors along some text, with the reference's numbers for that text and what they are held to."""

    oracle: Oracle
    errors: Errors
    bounds: Bounds

    @cached_property
    def calm(self) -> Errors:
        return self.bounds.less_flips(self.errors)

    @property
    def flipped(self) -> Mask:
        """The positions with an error that only another expert explains."""
        return np.asarray(self.calm.squares < self.errors.squares)

    @cached_property
    def cases(self) -> dict[str, Mask]:
        return by_case(self.oracle, self.errors)

    @cached_property
    def first_copies(self) -> Mask:
        return first_copies(self.oracle, self.errors)

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.oracle, self.errors, self.bounds.noise)

    @cached_property
    def directions(self) -> dict[str, list[tuple[Reading, Match]]]:
        """Each case's matches with the fingerprints. Limits in nats expect rounded weights, so those are left out."""
        noise = self.bounds.noise
        readings = Candidates(self.oracle, self.calm, noise), Confidence(self.oracle, self.calm, noise), self.choices
        return {
            case: [
                (reading, match)
                for reading in readings
                for match in matches(reading, where & self.first_copies)
                if self.bounds.measured or match.fault is not INT8
            ]
            for case, where in self.cases.items()
        }

    def drift_limit(self, name: str, where: slice | Mask) -> float | None:
        """Return one of the limits on drift, for some positions."""
        usual: float | None = getattr(self.bounds.limits, name)
        if not usual or self.bounds.float32_errors is None or getattr(self.bounds.own, name):
            return usual
        return max(usual, FLOAT32_HEADROOM * drift_of(self.bounds.float32_errors[:, self.errors.lines[where]]))

    def direction_limit(self, case: str) -> float:
        """Return the standard deviations at which one of a case's matches fails."""
        return deviations_for(_DIRECTION * Scorecard(self.oracle).budgets[case] / len(self.directions[case]))


def check_all(sample: Sample, *, tokens_may_differ: bool, by_direction: bool = True) -> Scorecard:
    """Make every check. Where each token must be the golden's, that leaves only the size of the error."""
    card, bounds = Scorecard(sample.oracle), sample.bounds
    check_drift(card, sample)
    for kind in (Candidates, Confidence) if bounds.measured else ():
        check_size(card, "noise", sample, SizeEvidence(kind(sample.oracle, sample.errors, bounds.noise), bounds.ties))
    if tokens_may_differ:
        check_tokens(card, sample)
        if by_direction and bounds.uses_fingerprints:
            check_direction(card, sample)
    return card


def check_drift(card: Scorecard, sample: Sample) -> None:
    """Hold each case, each prompt and each prompt's worst stretch to its limit in nats, where there is one."""
    errors, bounds, limit = sample.calm, sample.bounds, sample.drift_limit
    for case, where in sample.cases.items():
        card.measure("drift", errors.drift(where), limit("drift", where), Place(case), "drift is {}")
    for prompt, span in errors.spans.items() if bounds.limits.prompt_drift else ():
        card.measure("prompt-drift", errors.drift(span), limit("prompt_drift", span), card.place(prompt), "drift is {}")
    for prompt, span in errors.spans.items() if bounds.limits.stretch_drift else ():
        start, value = worst_stretch(errors.squares[span], errors.counts[span])
        most, message = limit("stretch_drift", slice(span.start + start, span.stop)), f"drift over {STRETCH} positions"
        card.measure("stretch-drift", value, most, card.place(prompt, start), f"{message} is {{}}")


def worst_stretch(squares: Floats, counts: Ints | Mask) -> tuple[int, float | None]:
    """Return the start and the root mean square of the worst STRETCH consecutive positions."""
    size = min(STRETCH, len(squares))
    totals, known = (sliding_window_view(each, size).sum(axis=1) for each in (squares, counts))
    # A stretch with gaps must not count for more than a whole one.
    means = totals / max(known.max(), 1)
    return int(means.argmax()), float(np.sqrt(means.max())) if known.any() else None


def check_size(card: Scorecard, name: str, sample: Sample, sizes: SizeEvidence) -> None:
    """Weigh the size of one reading's error in every group of positions. It takes half of its part of the budget."""
    errors, reading, own = sample.errors, sizes.reading, sample.bounds.own
    share = (_TOKENS if name == "choices" else _LOGPROBS) / 2 / _GROUPS

    def words(lead: str, where: Mask | slice) -> str:
        return lead + reading.words(where)

    # A fault in prefill, or at the edge of a cache block, touches too few positions to show in the whole case.
    groups = {"": reading.known}
    if not own.stretch_drift:
        groups["at first tokens, "] = errors.positions == 0
        groups[f"at the edges of blocks of {PAGE}, "] = lengths_of(sample.oracle, errors) % PAGE <= 1
    for case, where in sample.cases.items():
        if not (where & reading.known).any():
            continue
        for lead, group in groups.items():
            inside = where & group & sample.first_copies
            card.weigh(name, sizes.of_group(inside), card.spend(case, share), Place(case), partial(words, lead, inside))
        spans = {prompt: span for prompt, span in errors.spans.items() if where[span.start]}
        for prompt, span in spans.items():
            length = span.stop - span.start
            if not own.prompt_drift:
                [evidence], chance = sizes.of_windows(span, length), card.spend(case, share / len(spans))
                card.weigh(name, evidence, chance, card.place(prompt), partial(words, "", span))
            if not own.stretch_drift:
                size = min(STRETCH, length)
                each = sizes.of_windows(span, size)
                start, chance = int(each.argmax()), card.spend(case, share * length / where.sum()) / len(each)
                said = partial(words, f"over {size} positions, ", slice(span.start + start, span.start + start + size))
                card.weigh(name, each[start], chance, card.place(prompt, start), said)


def check_tokens(card: Scorecard, sample: Sample) -> None:
    """Check each chosen token's gap, how many tokens are not the reference's best, and whom near ties favour."""
    errors, bounds, choices = sample.errors, sample.bounds, sample.choices
    if bounds.limits.gap:
        # Such limits say how large the noise may be, and not how large it usually is.
        level = max(bounds.noise.level, bounds.limits.drift or 0, bounds.limits.gap / FROM_DRIFT["gap"])
        choices = Choices(sample.oracle, errors, bounds.noise.at(level))
    sizes, evidence = SizeEvidence(choices, bounds.ties), np.zeros(len(errors.lines))

    def words(line: int, gap: str) -> str:
        unlisted = errors.ranks[line] == errors.seen.shape[1]
        return f"the chosen token is {'at least ' * bool(unlisted)}{gap} nats below the reference's best"

    for case, where in sample.cases.items():
        evidence[where], chance = sizes.of_tokens(where), card.spend(case, _TOKENS / 4)
        for prompt in np.unique(errors.prompts[where]).tolist():
            span = errors.spans[prompt]
            used = sample.calm.gaps[span] / bounds.limits.gap if bounds.limits.gap else evidence[span] / -np.log(chance)
            position = int((used > 1).argmax() if used.max() > 1 else used.argmax())
            line, place = span.start + position, card.place(prompt, position)
            if bounds.limits.gap:
                card.measure("gap", sample.calm.gaps[line], bounds.limits.gap, place, words(line, "{}"))
            else:
                card.weigh("gap", evidence[line], chance, place, partial(words, line, f"{errors.gaps[line]:.3g}"))
        favour, flips, ties = runner_up_evidence(choices, where & sample.first_copies)
        said = partial("the runner-up was chosen at {} of the {} closest ties".format, flips, ties)
        card.weigh("choices", favour, card.spend(case, _TOKENS / 4), Place(case), said)
    check_size(card, "choices", sample, sizes)


def check_direction(card: Scorecard, sample: Sample) -> None:
    """Check that no case's error matches the fingerprint of a known fault."""
    allowed = sample.bounds.limits.fingerprint

    def deviations(match: Match, limit: float) -> float:
        """A limit in nats takes the place of the lean that rounding has."""
        return min(abs(match.z), limit * match.size / allowed) if allowed else match.deviations

    def words(match: Match) -> str:
        return f"the error looks as if {match.text} (r = {match.r:.2f}, z = {match.z:.1f}), by {match.size:.3g} nats"

    for case, directions in sample.directions.items():
        if found := [match for _, match in directions]:
            limit, chance = sample.direction_limit(case), card.spend(case, _DIRECTION) / len(found)
            breaches = [match for match in found if deviations(match, limit) > limit]
            match = breaches[0] if breaches else max(found, key=partial(deviations, limit=limit))
            card.weigh("fingerprint", evidence_of(deviations(match, limit)), chance, Place(case), partial(words, match))


def check_argmax(card: Scorecard, outputs: dict[int, Output]) -> None:
    """Check that each chosen token is the best of the engine's own log-probabilities."""
    for prompt, output in outputs.items():
        for position in not_argmax(output):
            message = "the chosen token is not the best of the engine's own log-probabilities"
            card.problems.append(Problem("not-argmax", message, *card.place(prompt, position)))
            break


def not_argmax(output: Output) -> Iterator[int]:
    if output.top_ids.size:
        for position in np.flatnonzero(output.top_ids[:, 0] != output.ids).tolist():
            own = candidates(output.top_ids[position], output.top_logprobs[position])
            if own and max(own.values()) - own.get(output.ids[position], min(own.values())) > TIE:
                yield position
