"""Whether a run gave enough evidence. Every position must be judged, but for a few that a server cannot show."""

import re
from collections import Counter

import numpy as np

from parity.judge.constants import MOST_UNKNOWN
from parity.judge.divergence import TIE, oracle_candidates
from parity.judge.drift import Errors
from parity.judge.limits import Bounds
from parity.store.records.golden import Golden
from parity.store.records.judgement import Problem, PromptResult
from parity.store.records.oracle import Oracle
from parity.store.records.row import Target
from parity.store.records.trace import Trace

_SPECIAL = re.compile(r"<.+>|\[[A-Z_/]+]")
_REASONS = {
    "hidden-end": "the server hides its end token",
    "hidden-token": "the server does not show which token it chose",
    "no-text": "the server takes text, and no text gives the tokens before them",
    "refused": "the server refused the request",
}


def why_unjudged(results: list[PromptResult], trace: Trace, target: Target) -> str | None:
    """Return why the run is inconclusive, if the engine was not followed to the end of every prompt."""
    left = sum(each.positions - each.judged for each in results if not trace.outputs[each.index].unknown)
    if not left:
        return None
    remedy = "This engine cannot be prompted again. Have the pinned weights at hand to score it, or give it an anchor."
    if target.reprompts is not None:
        remedy = f"Remove the target's `reprompts`, which is {target.reprompts}, or give it an anchor."
    positions = sum(each.positions for each in results)
    return f"{left} of the {positions} positions were not judged, and a pass needs them all. {remedy}"


def why_unscored(target: Target, can_score: bool) -> str:
    """Return why a run that has only IDs, and other ones than the oracle's, is inconclusive without scores."""
    remedy = "Have it give log-probabilities, or give the target an anchor."
    if can_score and not target.score:
        remedy = "Remove `score = false` from the target."
    elif can_score:
        remedy = "That takes the pinned weights: pass --weights DIR, or fetch them by running a transformers target."
    return (
        "the engine gave only IDs, and some are not the oracle's. A fault looks like rounding there, "
        f"unless the reference scores the engine's text. {remedy}"
    )


def why_unknown(golden: Golden, trace: Trace) -> str | None:
    """Return why the positions at which a server did not show its token leave too little for a pass, if they do."""
    if trace.refusal or any(output.unknown == "refused" for output in trace.outputs.values()):
        return trace.refusal or f"{_REASONS['refused']} for some prompts."
    for case in dict.fromkeys(golden.prompts[index].case for index in trace.asked):
        indices = [index for index in trace.asked if golden.prompts[index].case == case]
        counts, positions = _by_reason(golden, trace, indices), sum(len(golden.prompts[at].output) for at in indices)
        if counts.total() > MOST_UNKNOWN * positions:
            return (
                f"{counts.total()} of the {positions} positions of case {case} are unknown, and a pass allows "
                f"{MOST_UNKNOWN:.0%}: {_REASONS[counts.most_common(1)[0][0]]}. "
                "Use an engine that works with token IDs, or other prompts."
            )
    return None


def unknown_caveats(golden: Golden, trace: Trace) -> list[str]:
    """Return what limited the decoding, with the number of positions that were left unknown for each reason."""
    counts = _by_reason(golden, trace, trace.asked)
    return trace.caveats + [
        f"{count} position{'s' * (count != 1)} not judged: {_REASONS[reason]}" for reason, count in counts.items()
    ]


def logprob_caveats(oracle: Oracle, errors: Errors) -> list[str]:
    """Say in what way the engine gave fewer log-probabilities than the oracle has. None at all is "IDs only".

    A server may skip those of a token that ends inside a character, so a tenth of the positions goes unmentioned.
    """
    given, width = errors.listed[errors.listed > 0], oracle.top_ids.shape[1]
    if not given.size:
        return []
    caveats = []
    if (usual := int(np.sort(given)[(given.size - 1) // 10])) < width:
        caveats.append(f"only {usual} of {width} log-probabilities a position")
    if 10 * (errors.listed.size - given.size) > errors.listed.size:
        caveats.append(f"log-probabilities at only {given.size} of {errors.listed.size} positions")
    return caveats


def early_stops(oracle: Oracle, golden: Golden, trace: Trace, bounds: Bounds | None) -> list[Problem]:
    """Return a problem for each hidden end token at a position where no end token is a plausible choice.

    Which token it was is unknown, so any special one counts. `bounds` is None where every ID must be exact.
    """
    problems = []
    for index, output in trace.outputs.items():
        expected, position = golden.prompts[index], len(output.ids)
        if output.unknown != "hidden-end" or position >= len(expected.output):
            continue
        listed, (token, text) = oracle_candidates(oracle, index, expected.ids[:position]), expected.output[position]
        least = max(listed.values(), default=0) - (bounds.gap if bounds else TIE)
        plausible = {each: oracle.texts.get(each) for each, logprob in listed.items() if logprob >= least}
        plausible[token] = text
        if not any(each in oracle.golden.eos_ids or _SPECIAL.fullmatch(name or "") for each, name in plausible.items()):
            message = "the server stops here, where the model has no end token among its likely choices"
            problems.append(Problem("short-output", message, expected.case, index, position))
    return problems


def _by_reason(golden: Golden, trace: Trace, indices: list[int]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for index in indices:
        if (output := trace.outputs.get(index)) and output.unknown:
            counts[output.unknown] += max(len(golden.prompts[index].output) - len(output.ids), 0)
    return +counts
