"""Defects of an output that fail under every gate, whatever the golden says."""

from collections.abc import Collection, Iterator

import numpy as np

from parity.store.records.trace import NO_TOKEN, Output

Defect = tuple[str, str, int]
"""A problem's code, message and position."""


def malformed(output: Output, vocab_size: int | None) -> Iterator[Defect]:
    """Yield each non-finite log-probability and each ID outside the vocabulary."""
    broken = (~np.isfinite(output.top_logprobs) & (output.top_ids != NO_TOKEN)).any(axis=1)
    if broken.any():
        yield "non-finite", "a log-probability is NaN or infinite", int(broken.argmax())
    size = vocab_size or 2**31
    for position, token in enumerate(output.ids):
        if not 0 <= token < size:
            yield "bad-id", f"ID {token} is outside the vocabulary{f' of {size}' if vocab_size else ''}", position
            return
    if vocab_size and (outside := (output.top_ids >= vocab_size) | (output.top_ids < NO_TOKEN)).any():
        yield "bad-id", f"a candidate's ID is outside the vocabulary of {size}", int(outside.any(axis=1).argmax())


def end_of(ids: list[int], eos_ids: Collection[int]) -> int | None:
    """Return the length up to and including the first end token, or None if there is none."""
    return next((position + 1 for position, token in enumerate(ids) if token in eos_ids), None)


def badly_ended(ids: list[int], max_new_tokens: int, eos_ids: Collection[int]) -> Iterator[Defect]:
    """Yield a defect unless the output ends at its first end token, or else at `max_new_tokens`."""
    end = end_of(ids[:max_new_tokens], eos_ids)
    if end and len(ids) > end:
        yield "long-output", f"the output goes on after the end-of-sequence token {ids[end - 1]}", end
    elif len(ids) > max_new_tokens:
        yield "long-output", f"the output has {len(ids)} tokens, and {max_new_tokens} were asked for", max_new_tokens
    elif not end and len(ids) < max_new_tokens:
        yield (
            "short-output",
            f"the output stops after {len(ids)} of {max_new_tokens} tokens, with no end token",
            len(ids),
        )
