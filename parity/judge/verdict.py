"""Judging a trace against the oracle and the anchor."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from parity.judge.checks import check_argmax, check_limits
from parity.judge.controls import Controls
from parity.judge.coverage import logprob_caveats, too_little_judged
from parity.judge.divergence import divergences
from parity.judge.drift import Errors, errors_of
from parity.judge.limits import Bounds, bounds_of, gate_of
from parity.judge.own_text import OwnText, can_score, check_own_text
from parity.judge.own_text_controls import OwnTextControls
from parity.judge.routing import allow_for_flips
from parity.judge.scorecard import Scorecard
from parity.judge.suggest import suggestion
from parity.judge.unknown_positions import early_stops, too_much_unknown, unknown_caveats
from parity.schema.golden import Golden
from parity.schema.judgement import Against, CaughtFault, Judgement, Problem, PromptResult
from parity.schema.oracle import Oracle
from parity.schema.row import Target
from parity.schema.trace import NO_TOKEN, Trace

_CHANGED_TOKEN = CaughtFault("changed-token", "any changed token")
_NOT_SCORED = "the engine's own text was not scored, which takes the pinned weights, so only a gross fault would show"
_NOTHING_HOLDS = "neither the anchor nor any limit holds all of prompt {}. Propose a new anchor for the target."


@dataclass(frozen=True, slots=True)
class Anchored:
    """A target's anchor for this platform, and a trace along its prefixes."""

    anchor: Golden
    trace: Trace


def judge(
    oracle: Oracle, target: Target, trace: Trace, anchored: Anchored | None = None, *, needs_logprobs: bool = True
) -> Judgement:
    """An anchor takes over the exact comparison, and the oracle then holds the target only to its limits.

    If nothing fails, faults are planted in the same outputs, to learn whether anything could have failed.
    """
    gate, bounds = gate_of(target, oracle), bounds_of(target, oracle)
    errors, card = errors_of(oracle, trace.outputs), Scorecard(oracle)
    golden, followed = (anchored.anchor, anchored.trace) if anchored else (oracle.golden, trace)
    against: Against = "anchor" if anchored else "oracle"
    problems = list(dict.fromkeys([*trace.problems, *followed.problems]))
    results = [_result(oracle, golden, followed, index, errors, bounds) for index in followed.asked]
    errors = allow_for_flips(oracle, errors, bounds)
    own, unusable = own_text_of(oracle, target, trace)
    if own and not anchored:
        results = [_with_own_text(result, own) for result in results]
    exact, tokens_may_differ = gate == "exact" or bool(anchored), gate == "calibrated" or bool(anchored)

    if exact:
        problems += [
            Problem("divergence", f"the output leaves the {against}", result.case, result.index, result.first.position)
            for result in results
            if result.first and golden.holds(result.index, result.first.position)
        ]
    if needs_logprobs and target.logprobs:
        problems += _without_logprobs(oracle, trace)
    if bounds and oracle.has_floats:
        card = check_limits(oracle, errors, bounds, tokens_may_differ=tokens_may_differ)
        if tokens_may_differ:
            check_argmax(card, errors, trace.outputs)
        if own:
            check_own_text(card, own)
    elif gate == "calibrated" and not problems and not _unanswered(golden, trace):
        return Judgement(gate, against, results, inconclusive=suggestion(oracle, errors, target.dtype))
    problems += card.problems + early_stops(oracle, golden, followed, None if exact else bounds)
    if not problems:
        problems = _unanswered(golden, trace) or _unanswered(golden, followed) or _cut_short(results)
    checks, caveats = list(card.checks.values()), logprob_caveats(oracle, errors) + unknown_caveats(golden, followed)
    if not (anchored or trace.scores or trace.problems or errors.listed.any()) and can_score(oracle, target):
        caveats.append(_NOT_SCORED)
    # An anchor does not hold the tokens that were asked for after it was made, so only the limits hold those.
    outside_anchor = [index for index in trace.asked if not exact or index in golden.held]
    if anchored and outside_anchor:
        caveats.append(
            f"the anchor does not hold {len(outside_anchor)} of the prompts, which are judged against the oracle"
        )
    judgement = Judgement("exact" if anchored else gate, against, results, problems, checks, caveats=caveats)
    if problems:
        return judgement
    if reason := too_much_unknown(oracle.golden, trace) or too_much_unknown(golden, followed):
        return replace(judgement, inconclusive=reason)
    if unusable:
        return replace(judgement, inconclusive=unusable)
    if not (bounds and oracle.has_floats):
        if outside_anchor:
            return replace(judgement, inconclusive=_NOTHING_HOLDS.format(outside_anchor[0]))
        return replace(judgement, would_catch=[_CHANGED_TOKEN])
    controls = OwnTextControls(own) if own else Controls(oracle, errors, bounds, tokens_may_differ)
    if not outside_anchor:
        return _exact_pass(judgement, controls, target)
    # The limits see a prompt only as far as the engine followed the oracle.
    judged = [
        _result(oracle, oracle.golden, trace, each.index, errors, bounds) if each.index in golden.held else each
        for each in results
    ]
    judged = [_with_own_text(each, own) for each in judged] if own else judged
    if reason := too_little_judged(judged, target) or controls.missed(judged, target):
        return replace(judgement, inconclusive=reason)
    sharper = controls.sharper() if isinstance(controls, OwnTextControls) else None
    return replace(judgement, would_catch=controls.graded() or controls.wrong_tokens(), sharper=sharper)


def own_text_of(oracle: Oracle, target: Target, trace: Trace) -> tuple[OwnText | None, str | None]:
    """Return the engine's own text if the reference has scored it, or else why its scores cannot be used."""
    # No ties are known along another text, so there the reference's own flips stay part of the noise.
    oracle = dataclasses.replace(oracle, ties={})
    if not (trace.scores and (bounds := bounds_of(target, oracle)) and can_score(oracle, target)):
        return None, None
    own = OwnText(oracle, trace.scores, bounds, target.dtype)
    return (None, reason) if (reason := own.why_unusable(trace)) else (own, None)


def _with_own_text(result: PromptResult, own: OwnText) -> PromptResult:
    """Count the positions of the engine's own text, which may end sooner or later than the oracle's."""
    ids, golden = own.scores.texts.get(result.index), own.oracle.golden
    if not ids:
        return result
    positions = len(ids) if ids[-1] in golden.eos_ids else golden.prompts[result.index].tokens
    return replace(result, positions=positions, judged=min(len(ids), positions))


def _exact_pass(judgement: Judgement, controls: Controls | OwnTextControls, target: Target) -> Judgement:
    """Return an exact pass with the faults that it would have caught. An exact comparison can always fail."""
    if judgement.against == "anchor" and controls.missed([], target):
        caveat = "held to the anchor alone: the checks against the oracle could not have failed"
        return replace(judgement, would_catch=[_CHANGED_TOKEN], caveats=[*judgement.caveats, caveat])
    return replace(judgement, would_catch=[_CHANGED_TOKEN, *controls.graded()])


def _result(
    oracle: Oracle, golden: Golden, trace: Trace, index: int, errors: Errors, bounds: Bounds | None
) -> PromptResult:
    expected, output = golden.prompts[index], trace.outputs.get(index)
    if output is None:
        return PromptResult(index, expected.case, len(expected.output), 0)
    return PromptResult(
        index,
        expected.case,
        positions=len(expected.output),
        judged=min(len(output.ids), len(expected.output)),
        divergences=list(divergences(oracle, index, expected, output, bounds.gap if bounds else 0)),
        drift=errors.drift(errors.spans[index]) if index in errors.spans else None,
    )


def _without_logprobs(oracle: Oracle, trace: Trace) -> list[Problem]:
    """Return a problem for each case that mostly lacks log-probabilities. A server may skip a few."""
    message = "the engine gave no log-probabilities. If it cannot, declare `logprobs = false` on the target"
    first_without: dict[str, int] = {}
    # An output may also end three tokens into a character.
    unfinished = 3 * any((output.top_ids != NO_TOKEN).any() for output in trace.outputs.values())
    for index, output in trace.outputs.items():
        given = (output.top_ids != NO_TOKEN).any(axis=1).sum()
        if 4 * given + unfinished < len(output.ids):
            first_without.setdefault(oracle.golden.prompts[index].case, index)
    return [Problem("no-logprobs", message, case, index) for case, index in first_without.items()]


def _unanswered(golden: Golden, trace: Trace) -> list[Problem]:
    """Return a problem for each prompt without an output, so that an empty trace can never pass."""
    answered = {index for index, output in trace.outputs.items() if output.ids or output.unknown}
    missing = [index for index in trace.asked if index not in answered]
    if not trace.asked:
        return [Problem("missing-output", "no prompt was run")]
    return [Problem("missing-output", "there is no output", golden.prompts[index].case, index) for index in missing]


def _cut_short(results: list[PromptResult]) -> list[Problem]:
    """Return a problem for each output that stops before the golden does without having diverged."""
    return [
        Problem("short-output", "the output stops before the golden does", result.case, result.index, each.position)
        for result in results
        for each in result.divergences
        if each.actual is None
    ]
