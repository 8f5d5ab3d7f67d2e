"""An engine's own text with the reference's scores of it, in the form that any other run is judged in."""

import dataclasses

import numpy as np
from msgspec.structs import replace

from parity.judge.checks import Sample
from parity.judge.constants import BURST, FLOAT32_DRIFT, SHRINK
from parity.judge.drift import TINY, Errors, errors_of
from parity.judge.fingerprints import LEAST_FAULT
from parity.judge.known_faults import REPETITION
from parity.judge.limits import Bounds, gate_of
from parity.judge.noise import drift_of, long_sums
from parity.judge.scorecard import by_case
from parity.judge.ties import anywhere
from parity.store.records.changes import first_difference
from parity.store.records.oracle import Fingerprints, Floats, Oracle
from parity.store.records.row import Target
from parity.store.records.scores import Scores
from parity.store.records.trace import Output, Trace


def can_score(oracle: Oracle, target: Target) -> bool:
    """Return whether this target may write a text of its own, and a float32 reference exists to score it."""
    return oracle.golden.origin != "trusted" and gate_of(target, oracle) == "calibrated"


def along_own_text(oracle: Oracle, scores: Scores) -> tuple[Oracle, Errors]:
    """Return an oracle that has the engine's text in place of its own, and the engine's choices against that."""
    prompts = [
        replace(prompt, output=[(token, None) for token in scores.texts.get(index, ())])
        for index, prompt in enumerate(oracle.golden.prompts)
    ]
    own = Oracle(replace(oracle.golden, prompts=prompts), scores.top_ids, scores.top_logits)
    slopes = scores.slopes | {REPETITION.name: -_has_occurred(own)}
    fingerprints = Fingerprints(list(slopes), np.arange(len(own.top_ids)), np.stack(list(slopes.values())))
    own = dataclasses.replace(own, fingerprints=fingerprints)
    return own, errors_of(own, {index: Output.of(ids) for index, ids in scores.texts.items()})


def scored_sample(oracle: Oracle, bounds: Bounds, scores: Scores) -> Sample:
    own, errors = along_own_text(oracle, scores)
    # The scores give the shape of the noise, and the oracle its level, so that no engine widens it by what it writes.
    rounding = np.nan_to_num(scores.errors, posinf=0, neginf=0)
    sizes = rounding.std(axis=1, ddof=1) + TINY
    usual = np.minimum(sizes, BURST * np.median(sizes)) if bounds.ties else sizes
    spread = long_sums(own) if bounds.has_long_sums else np.ones(len(sizes))
    for where in by_case(own, errors).values():
        spread[where] *= np.sqrt((1 - SHRINK) * (usual[where] / drift_of(usual[where])) ** 2 + SHRINK)
        golden = [bounds.noise.spread[oracle.spans[index]] for index in np.unique(errors.prompts[where])]
        spread[where] *= drift_of(np.concatenate(golden)) / drift_of(spread[where])
    runs = rounding * (usual / sizes / spread)[:, None]
    noise = dataclasses.replace(bounds.noise, spread=spread, runs=runs[None] / max(drift_of(runs), TINY), quietest=1)
    ties = anywhere(bounds.ties, len(sizes)) if bounds.ties else None
    return Sample(own, errors, dataclasses.replace(bounds, noise=noise, ties=ties, float32_errors=None))


def _has_occurred(oracle: Oracle) -> Floats:
    """Return 1 for each candidate that is in the prompt or in the text so far, which a penalty lowers."""
    occurred = np.zeros(oracle.top_ids.shape)
    for prompt, span in zip(oracle.golden.prompts, oracle.spans, strict=True):
        seen = set(prompt.prompt_ids)
        for line, token in enumerate(prompt.ids, span.start):
            occurred[line] = [candidate in seen for candidate in oracle.top_ids[line].tolist()]
            seen.add(token)
    return occurred


def why_unusable(oracle: Oracle, bounds: Bounds, trace: Trace, scores: Scores) -> str | None:
    """Return why these scores cannot stand for this run, if that is so."""
    answered = {index for index, output in trace.outputs.items() if output.ids}
    chosen = np.array([token for ids in scores.texts.values() for token in ids])
    is_complete = scores.texts.keys() == answered and len(chosen) == len(scores.top_ids)
    if not (is_complete and (scores.top_ids == chosen[:, None]).any(axis=1).all()):
        return "the scores do not cover the engine's tokens."
    if not all(np.isfinite(each).all() for each in (scores.top_logits, *scores.slopes.values())):
        return "the reference computed NaN or infinity on the engine's text."
    errors, start = [], 0
    for index, ids in scores.texts.items():
        expected = oracle.golden.prompts[index].ids
        shared = min(first_difference(expected, ids) + 1, len(ids), len(expected))
        if ids[:shared] != trace.outputs[index].ids[:shared]:
            return "the scores are those of another text than the engine's."
        golden = oracle.top_logprobs[oracle.spans[index]][:shared]
        errors.append(scores.top_logits[start : start + shared, 1] - (golden[:, 1] - golden[:, 0]))
        start += len(ids)
    if (error := drift_of(np.concatenate(errors))) > max(LEAST_FAULT * bounds.noise.level, FLOAT32_DRIFT):
        return (
            f"the reference that scored the engine's text is {error:.2g} nats from the oracle. "
            "`parity explain` checks the golden against the reference."
        )
    return None
