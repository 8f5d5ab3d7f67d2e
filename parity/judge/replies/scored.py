"""A reply with the reference's distribution at each of its tokens, and what a sampler makes of that distribution."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from parity.judge.drift import Mask
from parity.store.records.oracle import Floats, Ints
from parity.store.records.sampler import Sampler

SINGLES, GROUPS, GROUPS_PER_ROOT = 72, 48, 8
"""A position has a column for each of its best tokens, and groups for the rest of the vocabulary.

Group i holds the tokens that lie from (i / GROUPS_PER_ROOT)^2 nats below the last single one.
"""
_GROUP_WIDTHS = np.diff((np.arange(GROUPS + 1) / GROUPS_PER_ROOT) ** 2)
_NEVER, _FIRM = 1e-300, 4


@dataclass(frozen=True)
class Rounding:
    """How large the errors of a correct engine's logits are. Their sizes are log-normal."""

    level: Floats
    """In nats, for each position."""
    width: float

    @property
    def firm(self) -> Floats:
        """For each position, the margin that rounding overturns less than once in a few thousand times."""
        return np.asarray(self.level * np.exp(_FIRM * self.width))

    def chance(self, nats: Floats, share_of_width: float = 1) -> Floats:
        """Return a bound on the chance that rounding moves one logit by so much against another. It has a row each."""
        deviations = np.log(np.maximum(nats / self.level[:, None], 1)) / (self.width * share_of_width)
        return np.where(nats > 0, np.maximum(np.exp(-(deviations**2) / 2) / 2, _NEVER), 1)


@dataclass(frozen=True)
class ScoredReply:
    """Every array has a row for each token of the reply."""

    prompt_ids: list[int]
    ids: list[int]
    top_ids: Ints
    logits: Floats
    """For each column, best first. A group has the mean of its tokens."""
    sizes: Floats
    """How many tokens each column holds."""
    chosen: Ints
    """The column of the reply's own token."""
    sampler: Sampler
    """Its temperature is None if that is unknown."""
    defaults: Sampler
    """The model's own settings, which a server may or may not apply where `sampler` names none."""
    rounding: Rounding
    judged: Mask
    spellings: Mask
    """The columns that the engine may have chosen, going by the text. `chosen` is one of them."""
    hidden: Mask
    """The columns that would have ended the reply without showing in it."""
    repeated: Mask
    """Where the context or the random number has come up before, so that the token is no new sample."""
    listed: Floats
    """[position, 2, candidate]: the log-probabilities that the engine lists, and the reference's logits. Else NaN."""

    @property
    def is_greedy(self) -> bool:
        return self.sampler.temperature == 0

    @property
    def widths(self) -> Floats:
        """How far apart the logits of one column's tokens may lie."""
        return np.concatenate([np.zeros(self.top_ids.shape[1]), _GROUP_WIDTHS])

    @cached_property
    def _occurrences(self) -> Ints:
        """Each token of the prompt and the reply with its place, in an order in which they can be counted."""
        context = np.array(self.prompt_ids + self.ids)
        return np.sort(context * len(context) + np.arange(len(context)))

    def counts(self, last: int | None, *, in_prompt: bool) -> Ints:
        """Return how often each single token has occurred so far, or among the `last` tokens."""
        ends = len(self.prompt_ids) + np.arange(len(self.ids))[:, None]
        starts = np.maximum(ends - last, 0) if last else 0 if in_prompt else len(self.prompt_ids)
        keys = self.top_ids.astype(np.int64) * len(self._occurrences)
        return np.searchsorted(self._occurrences, keys + ends) - np.searchsorted(self._occurrences, keys + starts)

    def at_chosen(self, values: Floats) -> Floats:
        return np.asarray(values[np.arange(len(self.ids)), self.chosen])


def penalized(reply: ScoredReply, sampler: Sampler) -> Floats:
    """Return the logits after the sampler's penalties, which are not followed into the groups."""
    if not sampler.penalties or sampler.repeat_last_n == 0:
        return reply.logits
    last = sampler.repeat_last_n and min(sampler.repeat_last_n % 2**31, len(reply.prompt_ids) + len(reply.ids))
    logits = reply.logits.copy()
    singles = logits[:, : reply.top_ids.shape[1]]
    if factor := sampler.repetition_penalty:
        singles *= np.where(reply.counts(last, in_prompt=True) > 0, np.where(singles > 0, 1 / factor, factor), 1)
    if sampler.presence_penalty or sampler.frequency_penalty:
        counts = reply.counts(last, in_prompt=False)
        singles -= (sampler.presence_penalty or 0) * (counts > 0) + (sampler.frequency_penalty or 0) * counts
    return logits


def weights_of(reply: ScoredReply, logits: Floats, temperature: Floats | float) -> Floats:
    """Return each column's chance at a temperature, before any cut-off."""
    return shares(reply.sizes * np.exp((logits - logits.max(axis=1, keepdims=True)) / temperature))


def shares(weights: Floats) -> Floats:
    return np.asarray(weights / np.maximum(weights.sum(axis=1, keepdims=True), _NEVER))


def chances(reply: ScoredReply, sampler: Sampler) -> Floats:
    """Return the chance that a sampler draws each column. Rounding softens its edges, and a greedy one's choice."""
    logits, noise = penalized(reply, sampler), reply.rounding.level[:, None]
    weights = weights_of(reply, logits, np.maximum(sampler.temperature or 0, noise))
    if not (sampler.cut_offs and sampler.temperature):
        return weights
    return shares(weights * (1 - np.tanh(beyond_cut_offs(reply, logits, sampler) / noise / 2)))


def beyond_cut_offs(reply: ScoredReply, logits: Floats, sampler: Sampler, *, in_turn: bool = True) -> Floats:
    """Return by how many nats rounding would have to move each column to keep it, or if negative to cut it off.

    With `in_turn`, top-p takes its share of what the other cut-offs have left, and not of the whole.
    """
    cut_offs, temperature = sampler.cut_offs, 1 if sampler.temperature_last else sampler.temperature or 1
    order = np.argsort(-logits, axis=1, kind="stable")

    def ahead(amounts: Floats) -> Floats:
        """Return the sum over the better columns."""
        sums = np.empty(logits.shape)
        np.put_along_axis(sums, order, np.take_along_axis(amounts, order, axis=1).cumsum(axis=1), axis=1)
        return sums - amounts

    def from_edge(kept: Mask) -> Floats:
        last_kept = np.where(kept, logits, np.inf).min(axis=1, keepdims=True)
        first_cut = np.where(kept, -np.inf, logits).max(axis=1, keepdims=True)
        return np.asarray(np.where(kept, first_cut, last_kept) - logits)

    beyond = np.full(logits.shape, -np.inf)
    if "min_p" in cut_offs:
        beyond = logits.max(axis=1, keepdims=True) + temperature * np.log(cut_offs["min_p"]) - logits
    if "top_k" in cut_offs:
        beyond = np.maximum(beyond, from_edge(ahead(reply.sizes) < cut_offs["top_k"]))
    if "top_p" in cut_offs:
        weights = weights_of(reply, logits, temperature)
        before, top_p = ahead(shares(weights * (beyond <= 0)) if in_turn else weights), max(cut_offs["top_p"], 1e-9)
        # A token gets in by passing the last one that is kept, or because those before it fall short of top-p.
        by_rank, by_mass = from_edge(before < top_p), temperature * (_log_odds(before) - _log_odds(np.array(top_p)))
        beyond = np.maximum(beyond, np.where(np.abs(by_mass) < np.abs(by_rank), by_mass, by_rank))
    return beyond


def _log_odds(share: Floats) -> Floats:
    return np.asarray(np.log(np.maximum(share, _NEVER) / np.maximum(1 - share, _NEVER)))
