"""The float32 margin between two tokens, for a golden that holds no log-probabilities of its own."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from parity.judge.limits import rounding_gap
from parity.judge.noise import drift_of
from parity.reference.model import Reference
from parity.reference.replay import Replay
from parity.reference.scoring import best_tokens, forced, rounding_errors
from parity.store.records.golden import Golden
from parity.store.records.judgement import ReferenceMargin
from parity.store.records.row import REFERENCE_DTYPES


class OtherToken(NamedTuple):
    """A token that a target chose in place of the golden's, after the golden's own prefix."""

    target: str
    dtype: str
    prompt: int
    position: int
    token: int


def measure_margins(reference: Reference, golden: Golden, others: Sequence[OtherToken]) -> list[ReferenceMargin]:
    """Return the margin of each token, and the most that rounding in its target's dtype can overturn there."""
    if not others:
        return []
    prompts = [golden.prompts[other.prompt] for other in others]
    texts = [(each.prompt_ids, each.ids[: other.position + 1]) for each, other in zip(prompts, others, strict=True)]
    sequences = forced(texts)
    pairs = np.array([[token, other.token] for (_, ids), other in zip(texts, others, strict=True) for token in ids])
    top_ids, logits = best_tokens(reference.model, sequences, pairs)
    replay, margins = Replay(reference.model, top_ids, sequences), []
    # A quantized target has no measured noise, and is at least as noisy as bfloat16.
    dtypes = [other.dtype if other.dtype in REFERENCE_DTYPES else "bfloat16" for other in others]
    runs = {
        dtype: [rounding_errors(reference, dtype, replay, logits, attention) for attention in (None, "eager")]
        for dtype in dict.fromkeys(dtypes)
    }
    for other, dtype, sequence in zip(others, dtypes, sequences, strict=True):
        line = sequence.lines[-1]
        values = dict(zip(top_ids[line].tolist(), logits[line].tolist(), strict=True))
        expected, actual = pairs[line].tolist()
        words = reference.token_texts({expected, actual}) | golden.texts
        margins.append(
            ReferenceMargin(
                other.target,
                other.prompt,
                other.position,
                expected,
                actual,
                margin=round(values[expected] - values[actual], 7),
                gap=round(max(values.values()) - min(values[expected], values[actual]), 7),
                dtype=dtype,
                limit=rounding_gap(max(drift_of(run[line]) for run in runs[dtype])),
                expected_text=golden.prompts[other.prompt].output[other.position][1] or words.get(expected),
                actual_text=words.get(actual),
            )
        )
    return margins
