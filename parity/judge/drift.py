"""How far an engine's log-probabilities lie from the oracle's, on the oracle's own prefixes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.schema.oracle import Floats, Ints, Oracle
from parity.schema.trace import NO_TOKEN, Output

Mask = NDArray[np.bool_]
_SOFTMAX_LANES = 8
"""The running sums that torch keeps on the narrowest CPU."""


@dataclass(frozen=True)
class Errors:
    """A line for each judged position, and a column for each of the oracle's candidates there."""

    prompts: Ints
    positions: Ints
    lines: Ints
    """Where each position is in the oracle's arrays."""
    nats: Floats
    """The engine's log-probability minus the oracle's."""
    seen: Mask
    """Whether the engine listed the candidate. If not, `nats` is the least error that explains its absence."""
    gaps: Floats
    """How far the chosen token is below the oracle's best: at least this, for one outside the oracle's list."""
    ceilings: Floats
    """The largest error that a candidate can have if the engine did not list it."""

    @cached_property
    def squares(self) -> Floats:
        return np.asarray((self.nats**2).sum(axis=1))

    @cached_property
    def counts(self) -> Ints:
        return np.asarray((self.seen | (self.nats != 0)).sum(axis=1))

    @cached_property
    def offsets(self) -> Floats:
        """Each position's mean error, which only reflects the normalization."""
        total = np.where(self.seen, self.nats, 0).sum(axis=1, keepdims=True)
        return np.asarray(total / np.maximum(self.seen.sum(axis=1, keepdims=True), 1))

    @cached_property
    def centred(self) -> Floats:
        return np.where(self.seen, self.nats - self.offsets, np.minimum(self.ceilings - self.offsets, 0))

    @cached_property
    def spread(self) -> Floats:
        """Each position's centred drift. NaN where fewer than two candidates bear on it."""
        counts = (self.seen | (self.centred != 0)).sum(axis=1)
        return np.where(counts > 1, np.sqrt((self.centred**2).sum(axis=1) / np.maximum(counts - 1, 1)), np.nan)

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Each prompt's lines."""
        prompts, starts, counts = np.unique(self.prompts, return_index=True, return_counts=True)
        return {int(prompt): slice(start, start + n) for prompt, start, n in zip(prompts, starts, counts, strict=True)}

    def drift(self, where: slice | Mask = slice(None)) -> float | None:
        """The root mean square error in nats, or None where the engine gave no log-probabilities."""
        count = self.counts[where].sum()
        return float(np.sqrt(self.squares[where].sum() / count)) if count else None


def errors_of(oracle: Oracle, outputs: dict[int, Output]) -> Errors:
    width = oracle.top_ids.shape[1]
    none = np.zeros(0, np.int64)
    table = np.zeros((0, width))
    parts: list[tuple[NDArray[Any], ...]] = [(none, none, none, table, table.astype(bool), np.zeros(0), table)]
    for index, output in sorted(outputs.items()) if oracle.has_floats else ():
        span = oracle.spans[index]
        positions = np.arange(min(len(output.ids), span.stop - span.start))
        lines = span.start + positions
        ids, logprobs = oracle.top_ids[lines], oracle.top_logprobs[lines].astype(np.float64)
        judged = output.head(len(positions))
        chosen = ids == np.array(judged.ids, np.int64)[:, None]
        gaps = logprobs[:, 0] - np.where(chosen, logprobs, logprobs[:, -1:]).max(axis=1)
        nats, seen, ceilings = _differences(ids, logprobs, judged)
        ceilings = ceilings - (shift := _softmax_error(nats, seen, oracle.golden.vocab_size or 0))
        nats = np.where(seen, nats - shift, np.minimum(ceilings, 0))
        parts.append((np.full_like(positions, index), positions, lines, nats, seen, gaps, ceilings))
    return Errors(*(np.concatenate(column) for column in zip(*parts, strict=True)))


def _softmax_error(nats: Floats, seen: Mask, vocab_size: int) -> Floats:
    """A float32 softmax loses the terms too small to move its sum, which shifts all of a position's candidates alike.

    Correct engines sum in different orders, so a common shift of up to what can be lost is no drift.
    """
    most = vocab_size / _SOFTMAX_LANES * 2.0**-24
    shift = np.where(seen, nats, 0).sum(axis=1, keepdims=True) / np.maximum(seen.sum(axis=1, keepdims=True), 1)
    return np.asarray(shift.clip(-most, most))


def _differences(ids: Ints, logprobs: Floats, output: Output) -> tuple[Floats, Mask, Floats]:
    listed = (output.top_ids != NO_TOKEN) & np.isfinite(output.top_logprobs)
    values = np.where(listed, output.top_logprobs, 0).astype(np.float64)
    same = (ids[:, :, None] == output.top_ids[:, None, :]) & listed[:, None, :]
    seen = np.asarray(same.any(axis=2))
    found = np.where(same, values[:, None, :], -np.inf).max(axis=2, initial=-np.inf)
    # A candidate that the engine left out can be no likelier than the last one that it listed.
    ceilings = np.where(listed, values, np.inf).min(axis=1, keepdims=True, initial=np.inf) - logprobs
    return np.where(seen, found - logprobs, np.minimum(ceilings, 0)), seen, ceilings
