"""Positions at which a server did not show its token. They are never judged, and too many of them prevent a pass."""

import re
from collections import Counter

from parity.judge.divergence import TIE, oracle_candidates
from parity.judge.limits import Bounds
from parity.schema.golden import Golden
from parity.schema.judgement import Problem
from parity.schema.oracle import Oracle
from parity.schema.trace import Trace

MOST_OF_RUN, MOST_OF_CASE = 0.25, 0.5
_SPECIAL = re.compile(r"<.+>|\[[A-Z_/]+]")
_REASONS = {
    "hidden-end": "the server hides its end token",
    "hidden-token": "the server does not show which token it chose",
    "no-text": "the server takes text, and no text gives the tokens before them",
    "refused": "the server refused the request",
}


def unknown_caveats(golden: Golden, trace: Trace) -> list[str]:
    """Return what limited the decoding, with the number of positions that were left unknown for each reason."""
    counts = _by_reason(golden, trace, trace.asked)
    return trace.caveats + [
        f"{count} position{'s' * (count != 1)} not judged: {_REASONS[reason]}" for reason, count in counts.items()
    ]


def too_much_unknown(golden: Golden, trace: Trace) -> str | None:
    """Return why the unknown positions leave too little for a pass, if they do."""
    if trace.refusal or any(output.unknown == "refused" for output in trace.outputs.values()):
        return trace.refusal or f"{_REASONS['refused']} for some prompts."
    groups = [("the run", trace.asked, MOST_OF_RUN)]
    for case in dict.fromkeys(golden.prompts[index].case for index in trace.asked):
        groups.append(
            (f"case {case}", [each for each in trace.asked if golden.prompts[each].case == case], MOST_OF_CASE)
        )
    for name, indices, most in groups:
        counts, positions = (
            _by_reason(golden, trace, indices),
            sum(len(golden.prompts[each].output) for each in indices),
        )
        if counts.total() > most * positions:
            return (
                f"{counts.total()} of the {positions} positions of {name} are unknown, and a pass allows {most:.0%}: "
                f"{_REASONS[counts.most_common(1)[0][0]]}. Use an engine that works with token IDs, or other prompts."
            )
    return None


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
        plausible = {each: oracle.texts.get(each) for each, logprob in listed.items() if logprob >= least} | {
            token: text
        }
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
