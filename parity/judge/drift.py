"""How far an engine's log-probabilities lie from the oracle's, on the oracle's own prefixes."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from parity.store.records.oracle import Floats, Ints, Oracle
from parity.store.records.trace import NO_TOKEN, Output

Mask = NDArray[np.bool_]
TINY = 1e-9
"""It stands in for zero in a divisor."""
_SOFTMAX_LANES = 8
"""The running sums that torch keeps on the narrowest CPU."""


@dataclass(frozen=True)
class Errors:
    """An engine's errors, with a row for each judged position and a column for each of the oracle's candidates."""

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
    ranks: Ints
    """The chosen token's place in the oracle's list, or the length of the list for a token outside it."""
    best: Floats
    """The engine's highest log-probability minus the oracle's highest. NaN where the engine listed none."""
    output: Output
    """What the engine gave at these positions, with the prompts end to end."""
    floors: Floats
    """For each of the engine's candidates that the oracle does not list, the least error that explains it."""

    @cached_property
    def listed(self) -> Ints:
        """How many log-probabilities the engine gave at each position."""
        return np.asarray((self.output.top_ids != NO_TOKEN).sum(axis=1))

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
    def least_spread(self) -> Floats:
        """The same, also counting the tokens that have entered the list, and however few are left of the oracle's."""
        entered = np.maximum(self.floors - self.offsets, 0)
        squares = (self.centred**2).sum(axis=1) + (entered**2).sum(axis=1)
        counts = (self.seen | (self.centred != 0)).sum(axis=1)
        return np.asarray(np.sqrt(squares / np.maximum(counts - 1, 1)))

    @cached_property
    def spans(self) -> dict[int, slice]:
        """Each prompt's lines."""
        prompts, starts, counts = np.unique(self.prompts, return_index=True, return_counts=True)
        return {int(prompt): slice(start, start + n) for prompt, start, n in zip(prompts, starts, counts, strict=True)}

    def drift(self, where: slice | Mask = slice(None)) -> float | None:
        """Return the root mean square error in nats, or None if the engine gave no log-probabilities."""
        count = self.counts[where].sum()
        return float(np.sqrt(self.squares[where].sum() / count)) if count else None


def errors_of(oracle: Oracle, outputs: dict[int, Output]) -> Errors:
    """Compare each prompt's output with the oracle."""
    indices = sorted(outputs) if oracle.has_floats else []
    judged = [outputs[index].head(len(oracle.golden.prompts[index].output)) for index in indices]
    prompts = np.repeat(np.array(indices, np.int64), [len(output.ids) for output in judged])
    positions = np.array([position for output in judged for position in range(len(output.ids))], np.int64)
    return errors_at(oracle, prompts, positions, _joined(judged))


def errors_at(oracle: Oracle, prompts: Ints, positions: Ints, output: Output) -> Errors:
    """Compare an output that has a line for each of these positions with the oracle."""
    lines = np.array([span.start for span in oracle.spans])[prompts] + positions
    ids, logprobs = oracle.top_ids[lines], oracle.top_logprobs[lines].astype(np.float64)
    chosen = ids == np.array(output.ids, np.int64)[:, None]
    ranks = (chosen.cumsum(axis=1) == 0).sum(axis=1)
    highest = logprobs.max(axis=1, initial=-np.inf)
    gaps = highest - np.where(chosen, logprobs, logprobs[:, -1:]).max(axis=1, initial=-np.inf)
    nats, seen, ceilings, floors = _differences(ids, logprobs, output)
    shift = np.where(seen, nats, 0).sum(axis=1, keepdims=True) / np.maximum(seen.sum(axis=1, keepdims=True), 1)
    shift = shift.clip(-softmax_error(oracle), softmax_error(oracle))
    ceilings = ceilings - shift
    nats = np.where(seen, nats - shift, np.minimum(ceilings, 0))
    own = np.where(output.top_ids != NO_TOKEN, output.top_logprobs, -np.inf).max(axis=1, initial=-np.inf)
    best = np.where(np.isfinite(own), own - highest - shift[:, 0], np.nan)
    return Errors(prompts, positions, lines, nats, seen, gaps, ceilings, ranks, best, output, floors - shift)


def _joined(outputs: list[Output]) -> Output:
    ids = [token for output in outputs for token in output.ids]
    joined = Output.of(ids, top_k=max((output.top_ids.shape[1] for output in outputs), default=0))
    top_ids, top_logprobs, start = joined.top_ids, joined.top_logprobs.astype(np.float64), 0
    for output in outputs:
        block = slice(start, start := start + len(output.ids)), slice(output.top_ids.shape[1])
        top_ids[block], top_logprobs[block] = output.top_ids, output.top_logprobs
    return Output(ids, top_ids, top_logprobs)


def softmax_error(oracle: Oracle) -> float:
    """Return how far a float32 softmax can shift all of a position's candidates, by losing the smallest terms.

    Correct engines sum in different orders, so a common shift of up to that is no drift.
    """
    return float((oracle.golden.vocab_size or 0) / _SOFTMAX_LANES * 2.0**-24)


def _differences(ids: Ints, logprobs: Floats, output: Output) -> tuple[Floats, Mask, Floats, Floats]:
    listed = (output.top_ids != NO_TOKEN) & np.isfinite(output.top_logprobs)
    values = np.where(listed, output.top_logprobs, 0).astype(np.float64)
    same = (ids[:, :, None] == output.top_ids[:, None, :]) & listed[:, None, :]
    seen = np.asarray(same.any(axis=2))
    found = np.where(same, values[:, None, :], -np.inf).max(axis=2, initial=-np.inf)
    # A candidate that the engine left out can be no likelier than the last one that it listed.
    ceilings = np.where(listed, values, np.inf).min(axis=1, keepdims=True, initial=np.inf) - logprobs
    floors = np.where(listed & ~same.any(axis=1), values - logprobs[:, -1:], -np.inf) if ids.size else values
    return np.where(seen, found - logprobs, np.minimum(ceilings, 0)), seen, ceilings, floors
