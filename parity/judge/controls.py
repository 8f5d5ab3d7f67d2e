"""What a run that did not fail could have caught. A gate counts only if it could have failed."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from parity.judge.checks import Sample, check_all
from parity.judge.constants import MARGIN
from parity.judge.drift import TINY, Mask, errors_at, softmax_error
from parity.judge.fingerprints import slopes_at
from parity.judge.known_faults import (
    ATTENTION_SCALE,
    KNOWN,
    LOGIT_SCALE,
    NORM_EPSILON,
    REPETITION,
    ROPE_THETA,
    KnownFault,
)
from parity.judge.noise import centre
from parity.judge.readings import Candidates
from parity.store.records.judgement import CaughtFault, Problem
from parity.store.records.row import Limits, Target
from parity.store.records.trace import NO_TOKEN, Output

BLOCK = "block"
_STATED = (
    ROPE_THETA,
    KnownFault(BLOCK, "layer", "any one block"),
    ATTENTION_SCALE,
    replace(LOGIT_SCALE, words="the logit scale"),
    NORM_EPSILON,
)
_WANTED_THETA = math.log(1.3)


def why_too_weak(sample: Sample, target: Target) -> str | None:
    """Return why the run is inconclusive, if it cannot tell a fault or if a gross one that is planted in it passes."""
    errors = sample.errors
    if sample.flipped.mean() > 1 / 2:
        return (
            "most positions have an error that a fault or an early change of expert would give alike. "
            "Judge more prompts, so that one such change cannot reach most of them."
        )
    if target.limits != Limits():
        remedy = "Tighten the target's `limits`."
    else:
        more = "tokens" if errors.listed.min() >= errors.seen.shape[1] else "log-probabilities or tokens"
        remedy = f"This model is too noisy in {target.dtype} for so little evidence. Judge more {more}, or use float32."
    every_other = np.arange(len(errors.lines)) % 2 == 0
    rests_on_flips = errors.ranks.any() and not errors.listed.any()
    if not rests_on_flips:
        control, what = _unrelated(sample, np.ones_like(every_other)), "unrelated tokens at every position"
    else:
        # Of a token outside the list, IDs alone show no more than that it is as bad as the last one in it.
        ids = np.where(every_other, sample.oracle.top_ids[errors.lines, -1], errors.output.ids)
        control, what = Output.of(ids.tolist()), "an unlikely token at every other position"
    failed = {each.case for each in _problems(sample, control)}
    for case in sample.cases:
        if case not in failed:
            return f"{what} of case {case} would also have passed. {remedy}"
    if not rests_on_flips and not _problems(sample, _unrelated(sample, every_other)):
        return f"an unrelated token at every other position would also have passed. {remedy}"
    return None


def wrong_tokens(sample: Sample) -> list[CaughtFault]:
    """Return what the choice of tokens alone shows, for a run that is not too weak."""
    caught = [CaughtFault("unrelated-tokens", "unrelated tokens throughout a case")]
    second = sample.oracle.top_ids[sample.errors.lines, min(1, sample.oracle.top_ids.shape[1] - 1)]
    if _problems(sample, Output.of(second.tolist())):
        caught.append(CaughtFault("second-best", "the second-best token at every position"))
    return caught


def _problems(sample: Sample, output: Output) -> list[Problem]:
    """Limits that were set by hand must catch a control themselves, without the count of other tokens."""
    errors = errors_at(sample.oracle, sample.errors.prompts, sample.errors.positions, output)
    by_hand = sample.bounds.own.drift or sample.bounds.own.gap
    card = check_all(replace(sample, errors=errors), tokens_may_differ=True, by_direction=False)
    return [problem for problem in card.problems if not (by_hand and problem.code == "choices")]


def _unrelated(sample: Sample, where: Mask) -> Output:
    """Return the run's output with tokens that the oracle never lists at these positions."""
    output, unlisted = sample.errors.output, int(sample.oracle.top_ids.max()) + 1
    replaced = where[:, None] & (output.top_ids != NO_TOKEN)
    top_ids = np.where(replaced, unlisted + np.arange(output.top_ids.shape[1]), output.top_ids)
    return Output(np.where(where, unlisted, output.ids).tolist(), top_ids, output.top_logprobs)


def least_caught(sample: Sample, *, tokens_may_differ: bool) -> dict[str, float]:
    """Return, for each known fault, a size at which it would have failed in either direction."""
    by_direction = tokens_may_differ and sample.bounds.uses_fingerprints
    sizes: dict[str, float] = {}
    for name, size in [*_shown_in_drift(sample), *(_shown_in_direction(sample) if by_direction else ())]:
        sizes[name] = min(sizes.get(name, math.inf), MARGIN * size)
    stored = sample.oracle.fingerprints.names if sample.oracle.fingerprints else []
    if blocks := [name for name in stored if name not in KNOWN]:
        sizes[BLOCK] = max(sizes.get(name, math.inf) for name in blocks)
    return sizes


def _shown_in_direction(sample: Sample) -> Iterator[tuple[str, float]]:
    """A fault must cancel whatever lean the run has, and then reach the limit."""
    for case, directions in sample.directions.items():
        for reading, match in directions:
            limit = sample.direction_limit(case)
            if match.reach > limit:
                by_chance = limit * match.scatter / math.sqrt(1 - (limit / match.reach) ** 2)
                needed = max(by_chance, sample.bounds.limits.fingerprint or limit * match.lean)
                # The best log-probability also moves with the tokens outside the list, which no fingerprint records.
                is_partial = reading.errors.listed.any() and not isinstance(reading, Candidates)
                yield (
                    match.name,
                    (needed + max(match.size, match.scatter)) / match.strength * (MARGIN if is_partial else 1),
                )


def _shown_in_drift(sample: Sample) -> Iterator[tuple[str, float]]:
    """A fault must cancel whatever drift the run has, and then reach the limit on a case's."""
    errors = sample.calm
    for where in sample.cases.values():
        limit, drift = sample.drift_limit("drift", where), errors.drift(where)
        if limit and drift is not None:
            names, slopes, covered = slopes_at(sample.oracle, errors, where)
            needed = limit + drift
            if errors.listed.max() > 1:
                slopes = centre(slopes)
            else:
                needed = MARGIN * (needed + softmax_error(sample.oracle))
            strengths = np.sqrt((slopes**2 * errors.seen[covered]).sum(axis=(1, 2)) / errors.counts[where].sum())
            yield from zip(names, (needed / np.maximum(strengths, TINY)).tolist(), strict=True)


def stated(sizes: dict[str, float]) -> list[CaughtFault]:
    """Return the faults whose size is one that a fingerprint can predict, with that size rounded up."""
    caught = []
    for fault in _STATED:
        if sizes.get(fault.name, math.inf) > fault.linear_up_to:
            continue
        size = rounded_up(fault.change_of(sizes[fault.name]))
        if size >= 1:  # an epsilon cannot be more than 100% too low
            words = f"{fault.words} {math.ceil(1 + size)} times too high"
            caught.append(CaughtFault(fault.name, words, float(math.ceil(size))))
        else:
            percent = np.format_float_positional(100 * size, precision=2, fractional=False, trim="-")
            caught.append(CaughtFault(fault.name, f"{fault.words} off by {percent}%", size))
    if REPETITION.name in sizes:
        size = rounded_up(sizes[REPETITION.name])
        caught.append(CaughtFault(REPETITION.name, f"a penalty of {size:g} nats on repeated tokens", size))
    return caught


def tokens_for_sharper_verdict(sample: Sample, sizes: dict[str, float]) -> str:
    """Say how many tokens a sharper verdict would need. The size that is caught falls as their square root."""
    tokens = max(int((where & sample.first_copies).sum()) for where in sample.cases.values())
    growth, fault = 4.0, "faults of half the size"
    if _WANTED_THETA < sizes.get(ROPE_THETA.name, math.inf) < math.inf:
        growth, fault = (sizes[ROPE_THETA.name] / _WANTED_THETA) ** 2, "RoPE theta off by 30%"
    return f"to catch {fault}, judge about {rounded_up(growth * tokens):,.0f} tokens in one case"


def rounded_up(value: float) -> float:
    """Return a value rounded up to two digits."""
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
