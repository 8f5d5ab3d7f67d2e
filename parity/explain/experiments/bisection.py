"""Bisecting for the length at which an engine goes wrong, by sending it shorter starts of a failing prompt."""

from dataclasses import replace
from typing import Any

import numpy as np

from parity.engines.base import Engine
from parity.engines.follow import free_run
from parity.errors import CannotRun
from parity.explain.evidence.onset import Onset
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.reference.replay import ForcedSequence, Replay
from parity.store.host.console import progress
from parity.store.records.golden import Expected
from parity.store.records.trace import NO_TOKEN

_DECODED = 3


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
        if (middle := (right + wrong) // 2) == right:
            break
        if (found := excess(middle, in_prefill=in_prefill)) > 1:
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
    request = Expected(like.case, ids, tokens, like.output[:1])
    trace = free_run(engine, [request] * (index + 1), [index], "asking the engine again")
    if trace.problems or not (output := trace.outputs[index]).ids:
        raise CannotRun(trace.problems[0].message if trace.problems else "the engine gave no token")
    listed = output.top_ids != NO_TOKEN
    sequence = ForcedSequence(ids + output.ids[:-1], range(len(output.ids)))
    errors = output.top_logprobs - Replay(model, np.where(listed, output.top_ids, 0), [sequence]).logits()
    return [float(row[known].std(ddof=1)) if known.sum() > 1 else 0 for row, known in zip(errors, listed, strict=True)]
