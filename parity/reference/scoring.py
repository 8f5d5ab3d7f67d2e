"""The reference along given texts: scoring what an engine wrote, and the margins of a golden that has only IDs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch

from parity.judge.known_faults import ROPE_THETA
from parity.judge.limits import rounding_gap
from parity.judge.noise import centre, drift_of
from parity.reference.fingerprints import PROBES, probes, slopes_along
from parity.reference.model import Reference
from parity.reference.noise import EAGER_TOKENS
from parity.reference.replay import ForcedSequence, Replay
from parity.store.host.console import progress
from parity.store.records.golden import TOP_K, Golden
from parity.store.records.judgement import ReferenceMargin
from parity.store.records.oracle import Floats, Ints, Oracle
from parity.store.records.row import REFERENCE_DTYPES
from parity.store.records.scores import Scores

Text = tuple[list[int], list[int]]
"""A prompt's IDs, and the IDs that followed it."""


def score(reference: Reference, oracle: Oracle, texts: dict[int, Text]) -> Scores:
    """Return what a started reference makes of each token of these texts, which are keyed by their prompt's index."""
    model, ordered = reference.model, [texts[index] for index in sorted(texts)]
    sequences = forced(ordered)
    chosen = np.array([token for _, ids in ordered for token in ids])
    top_ids, logits = best_tokens(model, sequences, chosen[:, None])
    replay = Replay(model, top_ids, sequences)
    # Flips show only a larger change of theta, whose effect is no longer quite that of a small one.
    slopes = slopes_along(replay, logits, probes(model, PROBES | {ROPE_THETA: 1.2}))
    errors = np.zeros(logits.shape)
    for attention, group in progress(list(_by_noisier_attention(oracle, sequences).items()), "scoring the noise: part"):
        part = Replay(model, top_ids, group)
        errors[part.lines] = rounding_errors(reference, "bfloat16", part, logits[part.lines], attention)
    return Scores({index: texts[index][1] for index in sorted(texts)}, top_ids, logits - logits[:, :1], errors, slopes)


def _by_noisier_attention(oracle: Oracle, sequences: list[ForcedSequence]) -> dict[str | None, list[ForcedSequence]]:
    """The limits allow for an engine like the oracle's noisier run, so its errors must be the ones that are scored."""
    runs = [centre(run) for run in oracle.noise.get("bfloat16", ())]
    is_noisier = len(runs) > 1 and drift_of(runs[1]) > drift_of(runs[0][np.isfinite(runs[1])])
    groups = defaultdict(list)
    for each in sequences:
        groups["eager" if is_noisier and len(each.ids) <= EAGER_TOKENS else None].append(each)
    return groups


def forced(texts: Sequence[Text]) -> list[ForcedSequence]:
    """Return the sequences that predict the texts' tokens, with the lines of all texts end to end."""
    ends = accumulate(len(ids) for _, ids in texts)
    return [
        ForcedSequence(prompt + ids[:-1], range(end - len(ids), end))
        for (prompt, ids), end in zip(texts, ends, strict=True)
    ]


@torch.no_grad()
def best_tokens(model: Any, sequences: list[ForcedSequence], wanted: Ints) -> tuple[Ints, Floats]:
    """Return each line's best tokens and their logits, best first. Its `wanted` tokens are always among them."""
    width = min(TOP_K, model.config.get_text_config().vocab_size)
    top_ids, top_logits = np.zeros((len(wanted), width), np.int32), np.zeros((len(wanted), width))
    replay = Replay(model, wanted, sequences)
    for batch in progress(replay.batches, "scoring: batch"):
        logits = replay.all_logits(batch, []).float()
        of_wanted = logits.gather(1, batch.candidates)
        ids = logits.scatter_(1, batch.candidates, torch.inf).topk(width).indices
        logits.scatter_(1, batch.candidates, of_wanted)
        values, order = logits.gather(1, ids).sort(descending=True, stable=True)
        del logits
        top_ids[batch.lines], top_logits[batch.lines] = ids.gather(1, order).cpu().numpy(), values.cpu().numpy()
    return top_ids, top_logits


def rounding_errors(reference: Reference, dtype: str, replay: Replay, logits: Floats, attention: str | None) -> Floats:
    """Return how far running the reference in `dtype` moves the `logits` of its candidates against each other."""
    with reference.computing_in(dtype, attention):
        return centre(replay.logits() - logits)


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
