"""The checks of an engine's output against the oracle's log-probabilities."""

import math
from collections.abc import Iterator
from functools import cache, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from parity.judge.choices import most_by_rounding, other_choices
from parity.judge.confidence import FEW, confidence_matches, confidence_noise, has_few
from parity.judge.divergence import TIE, candidates
from parity.judge.drift import Errors, Mask
from parity.judge.fingerprints import INT8, Match, describe, matches
from parity.judge.limits import Bounds, float32_floors, gate_ratio_limit
from parity.judge.noise import Noise, drift_of
from parity.judge.routing import check_flips
from parity.judge.scorecard import Place, Scorecard, by_case, lengths_of
from parity.schema.judgement import Problem
from parity.schema.oracle import Floats, Ints, Oracle
from parity.schema.trace import Output

STRETCH = 4
PAGE = 16
_CONFIDENCE_ROOM = 1.5
"""One value a position scatters more than the mean of ten."""
_TIMES_NOISE = "is {} times the reference's own noise"


def check_drift(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Check the drift in nats of each case, of each prompt, and of each prompt's worst stretch."""
    oracle, noise = card.oracle, bounds.noise
    least = None if bounds.measured or bounds.own.drift else float32_floors(oracle)

    def floor(where: slice | Mask) -> float:
        return least(errors.lines[where]) if least else 0

    for case, where in by_case(oracle, errors).items():
        limit = max(bounds.drift, floor(where))
        if bounds.measured:
            # The noise checks are the sharp ones. This one adds what they leave out: each position's mean error.
            local = drift_of(noise.spread[errors.lines[where]]) / noise.level
            limit *= local * gate_ratio_limit(noise, int(where.sum()))
        card.check("drift", errors.drift(where), limit, Place(case))
    for prompt, span in errors.spans.items():
        limit = bounds.own.prompt_drift or max(bounds.prompt_drift, floor(span))
        card.check("prompt-drift", errors.drift(span), limit, card.place(prompt))
        start, value = worst_stretch(errors.squares[span], errors.counts[span])
        limit = bounds.own.stretch_drift or max(bounds.stretch_drift, floor(slice(span.start + start, span.stop)))
        card.check("stretch-drift", value, limit, card.place(prompt, start), f"drift over {STRETCH} positions is {{}}")


def worst_stretch(squares: Floats, counts: Ints | Mask) -> tuple[int, float | None]:
    """Return the start and the root mean square of the worst STRETCH consecutive positions."""
    size = min(STRETCH, len(squares))
    totals, known = (sliding_window_view(each, size).sum(axis=1) for each in (squares, counts))
    # A stretch with gaps must not count for more than a whole one.
    means = totals / max(known.max(), 1)
    return int(means.argmax()), float(np.sqrt(means.max())) if known.any() else None


def check_noise(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Check the error as a multiple of the reference's own at each position, so that quiet positions count fully."""
    oracle, noise = card.oracle, bounds.noise
    ratios = np.where(errors.listed > 1, errors.spread / noise.spread[errors.lines], np.nan)
    known = np.isfinite(ratios)
    # The error of a few candidates scatters more than that of all, so such a position counts for less than one.
    width = errors.seen.shape[1]
    worth = known * np.sqrt(np.clip((errors.listed - 1) / max(width - 1, 1), 0, 1))
    limit_for = cache(partial(gate_ratio_limit, noise))

    def check_group(name: str, where: slice | Mask, place: Place, what: str = "the error") -> None:
        if count := math.ceil(worth[where].sum()):
            card.check(name, drift_of(ratios[where]), limit_for(count), place, f"{what} {_TIMES_NOISE}")

    # A fault in prefill, or at the edge of a cache block, touches too few positions to show in the whole case.
    groups = {
        "at first tokens": errors.positions == 0,
        f"at the edges of blocks of {PAGE}": lengths_of(oracle, errors) % PAGE <= 1,
    }
    for case, where in by_case(oracle, errors).items():
        check_group("noise", where, Place(case))
        if (few := where & has_few(errors)).any():
            value, limit = confidence_noise(oracle, errors, noise, few), _CONFIDENCE_ROOM * limit_for(int(few.sum()))
            card.check("best-noise", value, limit, Place(case), f"the error of the best log-probability {_TIMES_NOISE}")
        for name, group in groups.items() if not bounds.own.stretch_drift else ():
            if (where & group & known).sum() >= STRETCH:
                check_group("stretch-noise", where & group, Place(case), f"the error {name}")
    for prompt, span in errors.spans.items():
        if not bounds.own.prompt_drift:
            check_group("prompt-noise", span, card.place(prompt))
        if not bounds.own.stretch_drift:
            start, _ = worst_stretch(np.nan_to_num(ratios[span]) ** 2, known[span])
            stretch = slice(span.start + start, min(span.start + start + STRETCH, span.stop))
            check_group("stretch-noise", stretch, card.place(prompt, start), f"the error over {STRETCH} positions")


def check_gaps(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Check that each chosen token is no further below the oracle's best than rounding can explain."""
    limits = np.full(len(errors.lines), bounds.gap)
    if bounds.measured and not bounds.own.gap:
        limits *= bounds.noise.spread[errors.lines] / bounds.noise.level
    for prompt, span in errors.spans.items():
        used = errors.gaps[span] / limits[span]
        position = int((used > 1).argmax() if used.max() > 1 else used.argmax())
        gap, limit = errors.gaps[span][position], limits[span][position]
        unlisted = errors.ranks[span][position] == errors.seen.shape[1]
        message = f"the chosen token is {'at least ' * bool(unlisted)}{{}} below the oracle's best"
        card.check("gap", gap, limit, card.place(prompt, position), message)


def check_choices(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Rounding may explain each of many other tokens, and still not explain how many there are.

    A gap is only a lower bound for a token outside the oracle's list, so such tokens are also counted by themselves.
    """
    failed = {Place(each.case, prompt) for each in card.problems if each.case for prompt in (None, each.prompt)}
    groups: dict[Place, slice | Mask] = {Place(case): where for case, where in by_case(card.oracle, errors).items()}
    groups |= {card.place(prompt): span for prompt, span in errors.spans.items()}
    for what, chosen, chances in other_choices(card.oracle, errors, bounds):
        for place, where in groups.items():
            if place in failed or not (count := int(chosen[where].sum())):
                continue
            limit = most_by_rounding(chances[where])
            # With log-probabilities the other checks are far sharper, so this one is shown only if it fails.
            if count > limit or errors.listed[where].max() <= FEW:
                card.check("choices", count, limit, place, f"{{}} of {len(chosen[where])} tokens are {what}")


def check_argmax(card: Scorecard, errors: Errors, outputs: dict[int, Output]) -> None:
    """Check that each chosen token is the best of the engine's own log-probabilities."""
    for prompt in errors.spans:
        for position in not_argmax(outputs[prompt]):
            message = "the chosen token is not the best of the engine's own log-probabilities"
            card.problems.append(Problem("not-argmax", message, *card.place(prompt, position)))
            break


def not_argmax(output: Output) -> Iterator[int]:
    if output.top_ids.size:
        for position in np.flatnonzero(output.top_ids[:, 0] != output.ids).tolist():
            own = candidates(output.top_ids[position], output.top_logprobs[position])
            if own and max(own.values()) - own.get(output.ids[position], min(own.values())) > TIE:
                yield position


def check_fingerprints(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Check that no case's error matches the fingerprint of a known fault."""
    for case, where in by_case(card.oracle, errors).items():
        if found := judged_matches(card.oracle, errors, bounds.noise, where, quantized=not bounds.measured):
            breaches = [match for match in found if match.size > match.limit(bounds.fingerprint)]
            match = breaches[0] if breaches else max(found, key=lambda each: each.size / each.limit(bounds.fingerprint))
            resemblance = f"{describe(match.name, match.change)} (r = {match.r:.2f}, z = {match.z:.1f})"
            message = f"the error looks as if {resemblance}. That part of it is {{}}"
            card.check("fingerprint", match.size, match.limit(bounds.fingerprint), Place(case), message)


def judged_matches(oracle: Oracle, errors: Errors, noise: Noise, where: Mask, *, quantized: bool) -> list[Match]:
    """Return the fingerprint matches that count. A quantized target is expected to have rounded weights."""
    found = matches(oracle, errors, noise, where) + confidence_matches(oracle, errors, noise, where & has_few(errors))
    return [match for match in found if not (quantized and match.name == INT8)]


def check_limits(oracle: Oracle, errors: Errors, bounds: Bounds, *, tokens_may_differ: bool) -> Scorecard:
    """Make every check of an output against the oracle's log-probabilities."""
    card = Scorecard(oracle)
    check_drift(card, errors, bounds)
    if bounds.measured:
        check_noise(card, errors, bounds)
    check_flips(card, errors, bounds)
    if tokens_may_differ:
        check_gaps(card, errors, bounds)
        if bounds.uses_fingerprints:
            check_fingerprints(card, errors, bounds)
        check_choices(card, errors, bounds)
    return card
