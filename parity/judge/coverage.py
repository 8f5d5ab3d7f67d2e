"""Whether a run gave enough evidence: enough positions, and enough log-probabilities at each."""

import numpy as np

from parity.judge.drift import Errors
from parity.schema.judgement import PromptResult
from parity.schema.oracle import Oracle
from parity.schema.row import Target

LEAST_OF_RUN, LEAST_OF_CASE = 0.5, 0.25
_MOST_POSITIONS = 0.9
"""A server may skip the log-probabilities of a token that ends inside a character."""


def too_little_judged(results: list[PromptResult], target: Target) -> str | None:
    """Return why too few of the positions were judged for a pass, if that is so."""
    groups = [("the run", results, LEAST_OF_RUN)]
    for case in dict.fromkeys(result.case for result in results):
        groups.append((f"case {case}", [result for result in results if result.case == case], LEAST_OF_CASE))
    for name, group, least in groups:
        judged, positions = sum(each.judged for each in group), sum(each.positions for each in group)
        if judged < least * positions:
            return (
                f"only {judged} of the {positions} positions of {name} were judged, and a pass needs {least:.0%}. "
                + how_to_judge_more(target)
            )
    return None


def how_to_judge_more(target: Target) -> str:
    if target.engine == "file":
        return (
            "A dump is judged only up to each prompt's first other token, unless the weights are at hand to score it. "
            "Run the engine as a command or a server, which can be prompted again, or give the target an anchor."
        )
    return (
        "The engine must be prompted again after each other token. "
        f"Raise the target's `reprompts`, which is {target.reprompts}, or give it an anchor."
    )


def logprob_caveats(oracle: Oracle, errors: Errors) -> list[str]:
    """Say in what way the engine gave fewer log-probabilities than the oracle has. None at all is "IDs only"."""
    given, width = errors.listed[errors.listed > 0], oracle.top_ids.shape[1]
    if not given.size:
        return []
    caveats = []
    if (usual := int(np.quantile(given, 1 - _MOST_POSITIONS, method="lower"))) < width:
        caveats.append(f"only {usual} of {width} log-probabilities a position")
    if given.size < _MOST_POSITIONS * errors.listed.size:
        caveats.append(f"log-probabilities at only {given.size} of {errors.listed.size} positions")
    return caveats
