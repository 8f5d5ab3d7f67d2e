"""Sending one failing prompt to the engine again: alone, after other requests, and in its batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from parity.engines.base import Engine
from parity.engines.follow import batches, follow
from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun

_SHORT = 300
_BLOCK, _RELATED = 16, 4
_CONTRAST = 1.5
"""Rounding alone can take a prompt from just under its limit to just over."""


@dataclass(frozen=True, slots=True)
class ExperimentResult:
    cause: Cause | None
    note: str
    wrong_alone: bool = False
    """It goes wrong as the only request of a fresh engine, so neither a batch nor an earlier request is needed."""


def repeat_requests(run: RecordedRun, new_engine: Callable[[], Engine]) -> ExperimentResult | None:
    """Start the engine and repeat a prompt that is over its limit, if there is one: the worst of the shortest."""
    prompts, spans = run.oracle.golden.prompts, run.errors.spans
    lengths = {index: max(len(prompts[index].prompt_ids), _SHORT) for index in spans}
    wrong = [index for index in run.failed if _share_of_limit(run, index) > 1]
    if not wrong:
        return None
    index = min(wrong, key=lambda index: (lengths[index], -_share_of_limit(run, index)))
    others = [other for other in spans if other != index and lengths[other] == _SHORT]
    longest = max(others, key=lambda other: len(prompts[other].prompt_ids), default=index)
    batch = next(each for each in batches(prompts, spans, run.target.batch_size) if index in each)
    with _asking_once(new_engine()) as engine:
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
    if alone <= 1 and (related := _sharing_a_block(run, index)):
        # The first engine's cache now holds this prompt's own blocks, which would hide the fault.
        with _asking_once(new_engine()) as engine:
            cached = [_decode_and_score(run, engine, [each], each) for each in [*related, index]][-1]
        if cached > max(1, _CONTRAST * alone):
            names = f"prompt{'s' * (len(related) > 1)} {', '.join(map(str, related))}"
            evidence = (
                f"asked again, {used}, {later:.0%} after an unrelated prompt, "
                f"and {cached:.0%} after {names}, with which it has tokens in common"
            )
            return ExperimentResult(Cause("prefix-cache", "a prompt is wrong once a part is cached", evidence), "")
    if alone <= 1:
        return ExperimentResult(
            None, f"Asked again, prompt {index} was within its limit: the fault is slight, unsteady or gone."
        )
    # A server that was already running has had other requests.
    is_fresh = not run.target.server_url
    return ExperimentResult(
        None, f"Asked again, prompt {index} also goes wrong alone{', in a fresh engine' * is_fresh}.", is_fresh
    )


def _asking_once(engine: Engine) -> Engine:
    """A second prompt after a divergence would itself come after another request."""
    engine.job = engine.job.but(target=structs.replace(engine.job.target, reprompts=0))
    return engine


def _sharing_a_block(run: RecordedRun, index: int) -> list[int]:
    """Return the last few earlier prompts that have one of this prompt's cache blocks, at any place."""

    def blocks(index: int) -> set[tuple[int, ...]]:
        ids = run.oracle.golden.prompts[index].prompt_ids
        return {tuple(ids[end - _BLOCK : end]) for end in range(_BLOCK, len(ids) + 1, _BLOCK)}

    own = blocks(index)
    return [other for other in run.errors.spans if other < index and own & blocks(other)][-_RELATED:]


def _decode_and_score(run: RecordedRun, engine: Engine, batch: list[int], index: int) -> float:
    """Decode a batch, and return the share of its limit that prompt `index` uses."""
    trace = follow(engine, run.oracle.golden.prompts, batch, "asking the engine again")
    return _share_of_limit(replace(run, outputs=trace.outputs), index) if not trace.problems else np.inf


def _share_of_limit(run: RecordedRun, index: int) -> float:
    """Return the error of a prompt's first answer, as a share of its limit."""
    span, restarts = run.errors.spans[index], run.outputs[index].restarts
    first = slice(span.start, span.start + restarts[0] if restarts else span.stop)
    return run.share_of_limit(first)
