"""The least and the most chance that a correct engine gives each token, and the evidence that follows from those.

Let an engine's chances p lie between `least` and `most`, and let q be those of some fault. A token counts q / most
where q is above the band, q / least where it is below, and 1 inside it. The mean of that under p is at most
1 + sum(q - most)+ - sum(least - q)+, so it is divided by this. The product over a correct engine's tokens then reaches
1 / a with a chance of at most a, however long one looks (Ville's inequality).
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from parity.judge.constants import REPLY_LEAN, REUSED_DRAW
from parity.judge.replies.scored import ScoredReply, beyond_cut_offs, chances, penalized, shares, weights_of
from parity.store.records.oracle import Floats
from parity.store.records.sampler import Sampler

LLAMA_CPP_WINDOW = 64
"""How many tokens the penalties of llama.cpp and Ollama look back by default. Other engines look at all."""
_COLD = 2
"""Below this multiple of the noise, a temperature says less about the choice than rounding does."""
_EDGE_NOISE = 0.02
"""The groups give the mass before a cut-off about as exactly as this much noise would."""
_DOUBT = 0.02
"""Every fault keeps this share of the right chances, so that no single token refutes it."""
_SMALLEST = 1e-300


@dataclass(frozen=True)
class Band:
    reply: ScoredReply
    least: Floats
    most: Floats
    usual: Floats
    """The chances without rounding, under the commonest reading of the sampler."""

    @classmethod
    def of(cls, reply: ScoredReply) -> "Band":
        usual = chances(reply, reply.sampler)
        if reply.sampler.temperature is None:
            return cls(reply, np.zeros(usual.shape), np.ones(usual.shape), usual)
        bounds = np.array([_bounds(reply, sampler) for sampler in _readings(reply)])
        least, most = bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0)
        least[reply.repeated], most[reply.repeated] = 0, most[reply.repeated] * np.exp(REUSED_DRAW)
        least[reply.hidden], most[reply.hidden] = 0, 1
        return cls(reply, least, np.clip(most, _SMALLEST, 1), usual)

    def weigh(self, fault: Floats, stride: int) -> tuple[Floats, float]:
        """Return each token's evidence for the chances `fault` in nats, and the total to expect if they were true.

        That total is estimated from every `stride`th token.
        """
        reply, fault = self.reply, (1 - _DOUBT) * fault + _DOUBT * self.usual
        if reply.hidden.any():  # a fault can only be seen in how it shares out what is not hidden
            visible = (self.usual * ~reply.hidden).sum(axis=1, keepdims=True)
            fault = np.where(reply.hidden, self.usual, shares(fault * ~reply.hidden) * visible)
        nearest = np.clip(fault, self.least, self.most)
        mean = 1 + (fault - nearest).sum(axis=1, keepdims=True)
        ratios = np.maximum(fault, _SMALLEST) / np.maximum(nearest, _SMALLEST) / mean
        # Of the tokens that the text may stand for, the one that counts least is taken.
        evidence = np.log(np.where(reply.spellings, ratios, np.inf).min(axis=1)) * reply.judged
        expected = (fault[::stride] * np.log(ratios[::stride])).sum(axis=1).mean() * reply.judged.sum()
        return evidence, float(expected)


def _readings(reply: ScoredReply) -> Iterator[Sampler]:
    """Yield what engines make of the reply's settings, as far as that changes the logits."""
    for sampler in {reply.sampler, reply.sampler.over(reply.defaults)}:
        yield sampler
        if sampler.penalties and sampler.repeat_last_n is None:
            yield sampler.but(repeat_last_n=LLAMA_CPP_WINDOW)


def _bounds(reply: ScoredReply, sampler: Sampler) -> tuple[Floats, Floats]:
    logits, noise = penalized(reply, sampler), reply.rounding.level[:, None]
    overturned = reply.rounding.chance(logits.max(axis=1, keepdims=True) - logits - reply.widths)
    if not sampler.temperature:
        return np.zeros(logits.shape), overturned
    temperature = np.maximum(sampler.temperature, _COLD * noise)
    is_cold = temperature > sampler.temperature
    weights = weights_of(reply, logits, temperature)
    surely, perhaps = _kept(reply, logits, sampler)
    if sampler.penalties:
        surely = surely * (reply.widths == 0)
    least = weights * surely / (weights * perhaps).sum(axis=1, keepdims=True)
    most = weights * perhaps / ((weights * surely).sum(axis=1, keepdims=True) + weights * (1 - surely) + _SMALLEST)
    # Besides leaning a little, noise on average moves chance from the likeliest tokens to the others.
    usual, scaled = shares(weights * perhaps), noise / temperature
    lean = REPLY_LEAN * np.maximum(scaled, _EDGE_NOISE) * (1 - usual) + (reply.widths / temperature) ** 2 / 12
    spread = 2 * scaled**2 * ((usual**2).sum(axis=1, keepdims=True) - usual)
    least *= np.exp(np.minimum(spread, 0) - lean) * ~is_cold
    most *= np.exp(np.minimum(np.maximum(spread, 0) + lean, REUSED_DRAW))
    return least, np.maximum(most, overturned * np.where(is_cold, 1, weights.max(axis=1, keepdims=True)))


def _kept(reply: ScoredReply, logits: Floats, sampler: Sampler) -> tuple[Floats, Floats]:
    """Return the least and the most chance that each column outlasts the cut-offs, in any order that engines use."""
    if not sampler.cut_offs:
        return np.ones(logits.shape), np.ones(logits.shape)
    orders = (False, True) if sampler.temperature_last is None else (sampler.temperature_last,)
    beyond = [
        beyond_cut_offs(reply, logits, sampler.but(temperature_last=is_last), in_turn=in_turn)
        for is_last, in_turn in product(orders, (False, True))
    ]
    rounding = replace(reply.rounding, level=np.maximum(reply.rounding.level, _EDGE_NOISE))
    inside, outside = -np.max(beyond, axis=0) - 2 * reply.widths, np.min(beyond, axis=0) - reply.widths
    return 1 - rounding.chance(inside), rounding.chance(outside)
