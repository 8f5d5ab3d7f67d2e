"""Judging a trace against the oracle and the anchor."""

from dataclasses import dataclass

from msgspec.structs import replace

from parity.judge.checks import Sample, check_all, check_argmax
from parity.judge.constants import LEAST_LOGPROBS
from parity.judge.controls import least_caught, stated, tokens_for_sharper_verdict, why_too_weak, wrong_tokens
from parity.judge.coverage import (
    early_stops,
    logprob_caveats,
    unknown_caveats,
    why_unjudged,
    why_unknown,
    why_unscored,
)
from parity.judge.divergence import divergences
from parity.judge.drift import Errors, errors_of
from parity.judge.limits import Bounds, bounds_of, gate_of
from parity.judge.noise import long_sums
from parity.judge.scorecard import Scorecard
from parity.judge.scored import along_own_text, can_score, scored_sample, why_unusable
from parity.judge.suggest import suggestion
from parity.store.host.words import count
from parity.store.records.golden import Golden
from parity.store.records.judgement import Against, CaughtFault, Judgement, Problem, PromptResult
from parity.store.records.oracle import Oracle
from parity.store.records.row import Target
from parity.store.records.trace import NO_TOKEN, Trace

_CHANGED_TOKEN = CaughtFault("changed-token", "any changed token")
_NOTHING_HOLDS = "neither the anchor nor any limit holds all of prompt {}. Propose a new anchor for the target."


@dataclass(frozen=True, slots=True)
class Anchored:
    """A target's anchor for this platform, and a trace along its prefixes."""

    anchor: Golden
    trace: Trace


def judge(
    oracle: Oracle, target: Target, trace: Trace, anchored: Anchored | None = None, *, needs_logprobs: bool = True
) -> Judgement:
    """An anchor takes over the exact comparison, and the oracle then holds the target only to its limits."""
    gate, bounds, errors = gate_of(target, oracle), bounds_of(target, oracle), errors_of(oracle, trace.outputs)
    sample, unusable = sample_of(oracle, target, trace, errors, bounds)
    golden, followed = (anchored.anchor, anchored.trace) if anchored else (oracle.golden, trace)
    against: Against = "anchor" if anchored else "oracle"
    exact, tokens_may_differ = gate == "exact" or bool(anchored), gate == "calibrated" or bool(anchored)
    results = [_result(oracle, golden, followed, index, errors, bounds) for index in followed.asked]
    if not anchored:
        results = _as_sampled(results, oracle, sample)

    problems = list(dict.fromkeys([*trace.problems, *followed.problems]))
    if exact:
        problems += _divergences(results, golden, against, None if anchored or target.gate else sample)
    if needs_logprobs and target.logprobs:
        problems += _without_logprobs(oracle, trace)
    if not sample and gate == "calibrated" and not problems and not _unanswered(golden, trace):
        shown = along_own_text(oracle, trace.scores) if trace.scores else (oracle, errors)
        return Judgement(gate, against, results, inconclusive=suggestion(*shown, target.dtype))
    card = check_all(sample, tokens_may_differ=tokens_may_differ) if sample else Scorecard(oracle)
    if sample and tokens_may_differ:
        check_argmax(card, {index: trace.outputs[index] for index in errors.spans})
    problems += card.problems + early_stops(oracle, golden, followed, None if exact else bounds)
    problems = problems or _unanswered(golden, trace) or _unanswered(golden, followed) or _cut_short(results)

    caveats = logprob_caveats(oracle, errors) + unknown_caveats(golden, followed)
    if trace.speculative:
        caveats.append("speculative decoding: a drafted token without log-probabilities is judged by its ID alone")
    # An anchor does not hold the tokens that were asked for after it was made, so only the limits hold those.
    by_limits = [index for index in trace.asked if not exact or index in golden.held]
    if anchored and by_limits:
        caveats.append(f"the anchor does not hold {len(by_limits)} of the prompts, which are judged against the oracle")
    checks = list(card.checks.values())
    judgement = Judgement("exact" if anchored else gate, against, results, problems, checks, caveats=caveats)
    judgement = replace(judgement, allowances=_allowances(sample) if sample else [])
    if problems:
        return _with_advice(judgement, oracle, target, trace)
    if reason := why_unknown(oracle.golden, trace) or why_unknown(golden, followed) or unusable:
        return replace(judgement, inconclusive=reason)
    if not by_limits:
        return _exact_pass(judgement, sample, target, followed)
    if not sample:
        return replace(judgement, inconclusive=_NOTHING_HOLDS.format(by_limits[0]))
    along_oracle = [_result(oracle, oracle.golden, trace, index, errors, bounds) for index in by_limits]
    return _calibrated_pass(judgement, _as_sampled(along_oracle, oracle, sample), oracle, sample, target, trace)


def sample_of(
    oracle: Oracle, target: Target, trace: Trace, errors: Errors, bounds: Bounds | None
) -> tuple[Sample | None, str | None]:
    """Return what the checks are made on: the engine's own text if that was scored, and else the oracle's.

    With it comes the reason why a trace's scores cannot be used, if there is one.
    """
    if not (bounds and oracle.has_floats):
        return None, None
    if not (trace.scores and can_score(oracle, target)):
        return Sample(oracle, errors, bounds), None
    if reason := why_unusable(oracle, bounds, trace, trace.scores):
        return Sample(oracle, errors, bounds), reason
    return scored_sample(oracle, bounds, trace.scores), None


def _exact_pass(judgement: Judgement, sample: Sample | None, target: Target, trace: Trace) -> Judgement:
    """Return an exact pass with the faults that it would have caught. An exact comparison can always fail."""
    if reason := why_unjudged(judgement.prompts, trace, target):
        return replace(judgement, inconclusive=reason)
    is_anchored = judgement.against == "anchor"
    if sample and is_anchored and why_too_weak(sample, target):
        caveat = "held to the anchor alone: the checks against the oracle could not have failed"
        return replace(judgement, would_catch=[_CHANGED_TOKEN], caveats=[*judgement.caveats, caveat])
    graded = stated(least_caught(sample, tokens_may_differ=is_anchored)) if sample else []
    return replace(judgement, would_catch=[_CHANGED_TOKEN, *graded])


def _calibrated_pass(
    judgement: Judgement, results: list[PromptResult], oracle: Oracle, sample: Sample, target: Target, trace: Trace
) -> Judgement:
    """Return a pass with the faults that it would have caught, or else why the run could not have told."""
    is_scored = sample.oracle is not oracle
    has_evidence = is_scored or sample.errors.listed.any() or sample.bounds.limits.gap
    if not has_evidence and any(result.first for result in results):
        return replace(judgement, inconclusive=why_unscored(target, can_score(oracle, target)))
    if reason := why_unjudged(results, trace, target) or why_too_weak(sample, target):
        return replace(judgement, inconclusive=reason)
    sizes = least_caught(sample, tokens_may_differ=True)
    advice = tokens_for_sharper_verdict(sample, sizes) if is_scored else None
    return replace(judgement, would_catch=stated(sizes) or wrong_tokens(sample), tokens_for_sharper_verdict=advice)


def _allowances(sample: Sample) -> list[str]:
    """Name what this engine was allowed beyond the reference's noise."""
    allowances = []
    if sample.bounds.has_long_sums and (most := long_sums(sample.oracle)[sample.errors.lines].max(initial=1)) > 1:
        allowances.append(f"long prompts may have up to {most:.2g} times the noise, as attention is summed in float16")
    if flips := int(sample.flipped.sum()):
        allowances.append(f"near ties between experts may explain the larger errors at {count(flips, 'position')}")
    return allowances


def _with_advice(failed: Judgement, oracle: Oracle, target: Target, trace: Trace) -> Judgement:
    """Tell an engine that would pass if it summed attention in float16 how to declare that."""
    if target.dtype != "float16" or target.attention_sums or target.sums_in_float16 or failed.against == "anchor":
        return failed
    if judge(oracle, replace(target, attention_sums="float16"), trace).problems:
        return failed
    advice = (
        ". That is within what summing attention in float16 does to long prompts. If the engine is meant to, "
        'set `attention_sums = "float16"` on its target, or pass --attention-sums to `parity check`'
    )
    return replace(failed, problems=[replace(each, message=each.message + advice) for each in failed.problems])


def _as_sampled(results: list[PromptResult], oracle: Oracle, sample: Sample | None) -> list[PromptResult]:
    """Count the positions of the engine's own text if that was scored. It may end sooner or later than the oracle's."""
    if not sample or sample.oracle is oracle:
        return results
    counted = []
    for result in results:
        prompt = sample.oracle.golden.prompts[result.index]
        if prompt.output:
            positions = len(prompt.output) if prompt.ids[-1] in oracle.golden.eos_ids else prompt.tokens
            result = replace(result, positions=positions, judged=min(len(prompt.output), positions))
        counted.append(result)
    return counted


def _divergences(results: list[PromptResult], golden: Golden, against: Against, ties: Sample | None) -> list[Problem]:
    """Return a problem for each prompt that leaves the golden, other than at `ties` that float32 cannot settle."""
    problems = []
    for result in results:
        for each in result.divergences:
            if ties and each.margin is not None and each.margin_from == "oracle":
                line = ties.oracle.spans[result.index].start + each.position
                if each.margin < ties.bounds.float32_tie(line):
                    continue
            if golden.holds(result.index, each.position):
                message = f"the output leaves the {against}"
                problems.append(Problem("divergence", message, result.case, result.index, each.position))
            break
    return problems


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
    has_some = [(output.top_ids != NO_TOKEN).any() for output in trace.outputs.values() if output.ids]
    # Any token but the first of a prompt may have been drafted.
    if trace.speculative and sum(has_some) >= LEAST_LOGPROBS * len(has_some):
        return []
    unfinished = 3 * any(has_some)  # an output may also end three tokens into a character
    for index, output in trace.outputs.items():
        given = (output.top_ids != NO_TOKEN).any(axis=1).sum()
        if given < LEAST_LOGPROBS * (len(output.ids) - unfinished):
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
