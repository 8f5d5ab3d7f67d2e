"""Which tokens of a reply are no fair sample: those whose spelling is in doubt, and those that have come up before."""

from dataclasses import replace

import numpy as np

from parity.judge.drift import Mask
from parity.judge.replies.scored import ScoredReply

_PLAUSIBLE = 4
"""Another spelling is a doubt from so many nats less likely than the usual one, and a grave one from as many more."""
_AFTER_DOUBT, _AFTER_GRAVE_DOUBT = 1, 8
_BITS = 27


def doubts_of(reply: ScoredReply, fitting: Mask, assumed: int) -> ScoredReply:
    """Return a reply whose tokens were guessed from its text, with what may have been spelt otherwise left out.

    `fitting` has the columns that begin the same text. The first `assumed` tokens are not in the text at all.
    """
    leads = np.where(fitting & ~reply.spellings, reply.logits, -np.inf) - reply.at_chosen(reply.logits)[:, None]
    judged, temperature = reply.judged.copy(), 1 if reply.sampler.temperature is None else reply.sampler.temperature
    margins = _PLAUSIBLE * (temperature + reply.rounding.level)
    for position in np.flatnonzero(leads.max(axis=1) > -margins).tolist():
        is_grave = leads[position].max() > margins[position]
        # A greedy reply is held to the exact context, which is lost from here on.
        skipped = len(judged) if reply.is_greedy else _AFTER_GRAVE_DOUBT if is_grave else _AFTER_DOUBT
        judged[position + 1 : position + 1 + skipped] = False
    judged[: len(judged) if reply.chosen[:assumed].any() else assumed] = False
    return replace(reply, judged=judged, spellings=reply.spellings | (leads >= 0))


class Repeats:
    """Remembers contexts and seeds in a fixed amount of memory. What it takes for a repeat by mistake only counts less.

    An engine rounds alike in the same context, and draws the same random numbers from the same seed.
    """

    def __init__(self) -> None:
        self._seen = np.zeros(1 << _BITS >> 3, np.uint8)

    def of_context(self, reply: ScoredReply, images: bytes = b"") -> Mask:
        """A greedy engine has only one token for a context, so another one there is news."""
        keys, key = [], hash((*reply.prompt_ids, reply.is_greedy, images))
        for token in reply.ids:
            before, key = key, hash((key, token))
            keys.append(key if reply.is_greedy else before)
        return self._marked(keys)

    def of_seed(self, seed: int) -> bool:
        return bool(self._marked([hash((seed, number)) for number in (-3, -4, -5)]).all())

    def _marked(self, keys: list[int]) -> Mask:
        places = (np.array(keys) >> 8) % (1 << _BITS)
        bits = (1 << places % 8).astype(np.uint8)
        seen = self._seen[places >> 3] & bits > 0
        np.bitwise_or.at(self._seen, places >> 3, bits)
        return np.asarray(seen)
