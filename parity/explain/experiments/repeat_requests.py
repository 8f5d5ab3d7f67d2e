"""Sending one failing prompt to the engine again: alone, after another request, and in its batch."""

from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from parity.engines.base import Engine
from parity.engines.follow import batches, follow
from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun
from parity.judge.limits import ratio_limit

_LONGEST = 300
_CONTRAST = 1.5
"""Rounding alone can take a prompt from just under its limit to just over."""


@dataclass(frozen=True, slots=True)
class ExperimentResult:
    cause: Cause | None
    note: str
    wrong_alone: bool = False
    """It goes wrong as the only request of a fresh engine, so neither a batch nor an earlier request is needed."""


def repeat_requests(run: RecordedRun, engine: Engine) -> ExperimentResult | None:
    """Start the engine and repeat the worst short prompt. Return None if no short prompt is over its limit."""
    prompts = run.oracle.golden.prompts
    short = [index for index in run.errors.spans if len(prompts[index].prompt_ids) <= _LONGEST]
    index = max(short, key=lambda index: _share_of_limit(run, index), default=None)
    if index is None or _share_of_limit(run, index) <= 1:
        return None
    others = [other for other in short if other != index]
    longest = max(others, key=lambda other: len(prompts[other].prompt_ids), default=index)
    batch = next(each for each in batches(prompts, short, run.target.batch_size) if index in each)
    # A second prompt after a divergence would itself come after another request.
    engine.job = engine.job.but(target=structs.replace(engine.job.target, reprompts=0))
    with engine:
        alone = _decode_and_score(run, engine, [index], index)
        _decode_and_score(run, engine, [longest], longest)
        later = _decode_and_score(run, engine, [index], index)
        batched = _decode_and_score(run, engine, batch, index) if max(alone, later) <= 1 < len(batch) else None
    used = f"prompt {index} uses {alone:.0%} of its limit as the first request"
    if alone <= 1 and later > max(1, _CONTRAST * alone):
        evidence = f"asked again, {used}, and {later:.0%} after prompt {longest}"
        return ExperimentResult(Cause("request-state", "an earlier request changes a later one", evidence), "")
    if batched and batched > max(1, _CONTRAST * alone):
        evidence = f"asked again, {used}, {later:.0%} after another, and {batched:.0%} in its batch of {len(batch)}"
        return ExperimentResult(Cause("batching", "a prompt is right alone and wrong in a batch", evidence), "")
    if alone <= 1:
        return ExperimentResult(
            None, f"Asked again, prompt {index} was within its limit: the fault is slight, unsteady or gone."
        )
    # A server that was already running has had other requests.
    is_fresh = not run.target.server_url
    return ExperimentResult(
        None, f"Asked again, prompt {index} also goes wrong alone{', in a fresh engine' * is_fresh}.", is_fresh
    )


def _decode_and_score(run: RecordedRun, engine: Engine, batch: list[int], index: int) -> float:
    """Decode a batch, and return the share of its limit that prompt `index` uses."""
    trace = follow(engine, run.oracle.golden.prompts, batch, "asking the engine again")
    return _share_of_limit(replace(run, outputs=trace.outputs), index) if not trace.problems else np.inf


def _share_of_limit(run: RecordedRun, index: int) -> float:
    """Return the error of a prompt's first answer, as a share of its limit."""
    span, restarts = run.errors.spans[index], run.outputs[index].restarts
    first = slice(span.start, span.start + restarts[0] if restarts else span.stop)
    return run.ratio(first) / ratio_limit(run.noise, first.stop - first.start)
