"""Asking the engine again: for a failing prompt in other company, or for shorter and shorter starts of one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec import structs

from parity.engines.base import Engine
from parity.engines.follow import batches, follow, free_run
from parity.errors import CannotRun
from parity.explain.causes import prompt_list
from parity.explain.positions import Onset
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.store.host.console import progress
from parity.store.records.golden import Expected
from parity.store.records.judgement import Cause
from parity.store.records.trace import NO_TOKEN

_SHORT = 300
_BLOCK, _RELATED = 16, 4
_CONTRAST = 1.5
"""Rounding alone can take a prompt from just under its limit to just over."""
_DECODED = 3


@dataclass(frozen=True, slots=True)
class ExperimentResult:
    cause: Cause | None
    note: str = ""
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
        return ExperimentResult(Cause("request-state", "an earlier request changes a later one", evidence))
    if batched and batched > max(1, _CONTRAST * alone):
        evidence = f"asked again, {used}, {later:.0%} after another, and {batched:.0%} in its batch of {len(batch)}"
        return ExperimentResult(Cause("batching", "a prompt is right alone and wrong in a batch", evidence))
    related = _sharing_a_block(run, index)
    if alone <= 1 and related:
        # The first engine's cache now holds this prompt's own blocks, which would hide the fault.
        with _asking_once(new_engine()) as engine:
            cached = [_decode_and_score(run, engine, [each], each) for each in [*related, index]][-1]
        if cached > max(1, _CONTRAST * alone):
            evidence = (
                f"asked again, {used}, {later:.0%} after an unrelated prompt, "
                f"and {cached:.0%} after {prompt_list(related)}, with which it has tokens in common"
            )
            return ExperimentResult(Cause("prefix-cache", "a prompt is wrong once a part is cached", evidence))
    if alone <= 1:
        note = f"Asked again, prompt {index} was within its limit: the fault is slight, unsteady or gone."
        return ExperimentResult(None, note)
    # A server that was already running has had other requests.
    is_fresh = not run.target.url
    note = f"Asked again, prompt {index} also goes wrong alone{', in a fresh engine' * is_fresh}."
    return ExperimentResult(None, note, wrong_alone=is_fresh)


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


def bisect(run: RecordedRun, model: Any, engine: Engine, onset: Onset) -> Onset | None:
    """Narrow an onset to one token with a started engine. Return None if the prompt is right when it is sent alone."""
    prompt = run.oracle.golden.prompts[onset.prompt]
    ids = prompt.prompt_ids + prompt.ids
    limit = ratio_limit(run.noise, 1) * float(run.noise.spread[run.oracle.spans[onset.prompt]].mean())

    def excess(length: int, *, in_prefill: bool) -> float:
        """Return the error at a length as a share of its limit. Decoding gets there from one token less."""
        start = ids[: length if in_prefill else length - 1]
        return _errors(model, engine, prompt, onset.prompt, start, 1 if in_prefill else 2)[-1] / limit

    for in_prefill in (onset.in_prefill, not onset.in_prefill):
        if (worst := excess(onset.wrong, in_prefill=in_prefill)) > 1:
            break
    else:
        return None
    # Other prompts showed the shorter length to be right, and this one may be wrong there.
    right, wrong = onset.right if excess(onset.right, in_prefill=in_prefill) <= 1 else 1, onset.wrong
    for _ in progress(range((wrong - right - 1).bit_length()), "bisecting for the length"):
        middle = (right + wrong) // 2
        if middle == right:
            break
        found = excess(middle, in_prefill=in_prefill)
        if found > 1:
            wrong, worst = middle, found
        else:
            right = middle
    in_decoding = not in_prefill or max(_errors(model, engine, prompt, onset.prompt, ids[:right], _DECODED)) > limit
    in_prefill = in_prefill or excess(wrong, in_prefill=True) > 1
    return replace(
        onset, right=right, wrong=wrong, excess=worst, in_prefill=in_prefill, in_decoding=in_decoding, is_bisected=True
    )


def _errors(model: Any, engine: Engine, like: Expected, index: int, ids: list[int], tokens: int) -> list[float]:
    """Have the engine continue `ids`, and return its centred drift from the reference at each new position."""
    from parity.reference.replay import ForcedSequence, Replay

    request = Expected(like.case, ids, tokens, like.output[:1])
    trace = free_run(engine, [request] * (index + 1), [index], "asking the engine again")
    if trace.problems or not trace.outputs[index].ids:
        raise CannotRun(trace.problems[0].message if trace.problems else "the engine gave no token")
    output = trace.outputs[index]
    listed = output.top_ids != NO_TOKEN
    sequence = ForcedSequence(ids + output.ids[:-1], range(len(output.ids)))
    errors = output.top_logprobs - Replay(model, np.where(listed, output.top_ids, 0), [sequence]).logits()
    return [float(row[known].std(ddof=1)) if known.sum() > 1 else 0 for row, known in zip(errors, listed, strict=True)]
