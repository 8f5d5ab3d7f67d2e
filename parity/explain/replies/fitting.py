"""How well a sampler accounts for some replies, and which sampler does so best."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from parity.judge.replies.alternatives import NO_CUT_OFFS, NO_PENALTIES
from parity.judge.replies.band import LLAMA_CPP_WINDOW
from parity.judge.replies.logprobs import logprob_errors
from parity.judge.replies.scored import GROUPS, ScoredReply, chances, shares
from parity.store.records.oracle import Floats
from parity.store.records.sampler import Sampler

CLEAR_GAIN = 7
"""A setting is named only if it makes the replies so many nats likelier."""
_STRAY = 1e-3
_MOST_SHORTFALL = 2.5
"""In standard deviations. A sampler that fits goes beyond it once in 160 times."""
_TURNS, _OUT_OF_REACH = 16, 30
"""The true sampler falls so many nats behind another one less than once in 10^13 times."""
_WAVERING = ((0, 0.95), (0.03, 0.04), (0.3, 0.01))
"""Temperatures and their weights for a greedy engine, so that a near miss counts for more than a far one."""
_HEATS = np.geomspace(0.2, 5, 33).tolist()
_TEMPERATURES = (0, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.2, 1.5, 2)
_SIZES = {
    "top_k": (1, 2, 3, 4, 5, 6, 8, 10, 15, 20, 25, 30, 40, 50, 64),
    "top_p": (0.1, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.92, 0.95, 0.98, 0.99),
    "min_p": (0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5),
    "repetition_penalty": (1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.5, 2),
    "presence_penalty": (0.2, 0.5, 1, 1.5, 2),
    "frequency_penalty": (0.05, 0.1, 0.2, 0.5, 1),
}
_LLAMA_CPP = {"top_k": 40, "top_p": 0.95, "min_p": 0.05, "temperature_last": True}


@dataclass(frozen=True)
class SamplerChange:
    """Settings in place of each request's own, and a factor on its temperature."""

    settings: dict[str, Any] = field(default_factory=dict)
    heat: float = 1

    def of(self, sampler: Sampler) -> Sampler:
        changed = sampler.but(**self.settings)
        return changed.but(temperature=(1 if changed.temperature is None else changed.temperature) * self.heat)

    def applied(self, reply: ScoredReply) -> ScoredReply:
        return replace(reply, sampler=self.of(reply.sampler))


def likelihood(reply: ScoredReply, of_columns: Floats | None = None) -> Floats:
    """Return each token's log-likelihood under the reply's sampler, or under other chances of its columns."""
    if of_columns is None:
        heats = _WAVERING if reply.is_greedy else [(reply.sampler.temperature, 1)]
        of_columns = np.sum(
            [weight * chances(reply, reply.sampler.but(temperature=heat)) for heat, weight in heats], axis=0
        )
    of_tokens = (1 - _STRAY) * of_columns / np.maximum(reply.sizes, 1) + _STRAY / reply.sizes[0].sum()
    of_spellings = np.where(reply.spellings, of_tokens, 0)
    of_text = of_spellings.max(axis=1)
    if reply.spellings[-1, -GROUPS:].all():  # it breaks off at bytes that are no text, which any rare token may be
        of_text[-1] = of_spellings[-1] @ reply.sizes[-1]
    return np.asarray(np.log(of_text))


def closeness(reply: ScoredReply) -> Floats:
    """Return a log-likelihood of each position's log-probabilities, which is 0 where they agree or are not listed."""
    return np.asarray(-2 * np.log1p((np.nan_to_num(logprob_errors(reply)) / reply.rounding.level) ** 2))


def gain_of(usual: ScoredReply, other: ScoredReply) -> float:
    """Return by how many nats a fault makes a reply likelier. A sampler leaves its log-probabilities as they are."""
    gains = likelihood(other) - likelihood(usual) + closeness(replace(other, sampler=usual.sampler)) - closeness(usual)
    return float(gains[usual.judged].sum())


def total(replies: Sequence[ScoredReply], change: SamplerChange) -> float:
    return sum(float(likelihood(change.applied(each))[each.judged].sum()) for each in replies)


def fit_sampler(replies: Sequence[ScoredReply]) -> SamplerChange:
    """Change one setting after another for as long as that clearly helps. The change may be an empty one."""
    best = SamplerChange()
    score = total(replies, best)
    for _ in range(3):
        change, of_change = _likeliest(replies, list(_steps(best, replies)))
        if of_change - score < CLEAR_GAIN:
            break
        best, score = change, of_change
    if best.heat != 1:
        finer = (replace(best, heat=best.heat * step) for step in np.geomspace(0.9, 1.1, 11).tolist())
        best = max(finer, key=lambda each: total(replies, each))
    # A setting that was taken first may only have stood in for one that came later.
    simpler = [replace(best, heat=1)] * (best.heat != 1)
    simpler += [replace(best, settings={k: v for k, v in best.settings.items() if k != key}) for key in best.settings]
    simpler += [
        replace(best, settings=best.settings | {key: off})
        for key, off in NO_CUT_OFFS.items()
        if best.settings.get(key, off) != off
    ]
    nearly_as_good = total(replies, best) - CLEAR_GAIN / 2
    return next((each for each in simpler if total(replies, each) > nearly_as_good), best)


def _likeliest(replies: Sequence[ScoredReply], changes: list[SamplerChange]) -> tuple[SamplerChange, float]:
    """Return the change that fits best, with its total. One that falls far behind is not tried on the other replies."""
    totals = dict.fromkeys(range(len(changes)), 0.0)
    for turn in range(_TURNS):
        totals = {at: so_far + total(replies[turn::_TURNS], changes[at]) for at, so_far in totals.items()}
        lead = max(totals.values())
        totals = {at: so_far for at, so_far in totals.items() if so_far > lead - _OUT_OF_REACH}
    best = max(totals, key=totals.__getitem__)
    return changes[best], totals[best]


def _steps(change: SamplerChange, replies: Sequence[ScoredReply]) -> Iterator[SamplerChange]:
    """Yield the changes to try next. Of two that fit equally well, the first is taken."""
    samplers = {each.sampler for each in replies}
    is_sampled = any(change.of(each).temperature for each in samplers)
    more: list[dict[str, Any]] = [NO_PENALTIES]
    if all(each.temperature for each in samplers):
        yield from (replace(change, heat=heat) for heat in _HEATS)
        more.append({"temperature": 0})
    else:
        more += [{"temperature": each} for each in _TEMPERATURES]
    if is_sampled:
        more += [{name: value} for name, value in NO_CUT_OFFS.items()] + [NO_CUT_OFFS, _LLAMA_CPP]
    for name, sizes in _SIZES.items():
        if name.endswith("penalty"):
            more += [{name: size, "repeat_last_n": last} for size in sizes for last in (None, LLAMA_CPP_WINDOW)]
        elif is_sampled:
            more += [{name: size} for size in sizes]
    yield from (replace(change, settings=change.settings | each) for each in more)


def shuns_likely_tokens(replies: Sequence[ScoredReply]) -> bool:
    """Return whether likely tokens are too rare for any temperature, given how rare the unlikely ones are.

    Another model's replies look hotter on the whole, but it differs among the good tokens more than heat does.
    """
    scores, covariance = np.zeros(2), np.zeros((2, 2))
    for reply in replies:
        if not reply.sampler.temperature:
            continue
        rows = reply.judged & ~reply.repeated & ~reply.hidden.any(axis=1)
        of_columns = chances(reply, reply.sampler)[rows]
        features = np.stack([of_columns * (reply.sizes[rows] == 1), reply.logits[rows] / reply.sampler.temperature])
        features -= (features * of_columns).sum(axis=2, keepdims=True)
        scores += features[:, np.arange(len(of_columns)), reply.chosen[rows]].sum(axis=1)
        covariance += np.einsum("apc,bpc,pc->ab", features, features, of_columns)
    beyond_heat = np.array([1, -covariance[0, 1] / (covariance[1, 1] or 1)])
    return bool(beyond_heat @ scores < -_MOST_SHORTFALL * np.sqrt(abs(beyond_heat @ covariance @ beyond_heat)))


def mixed(reply: ScoredReply, share: float, other: Floats) -> Floats:
    """Return the log-likelihoods if a share of the tokens is drawn by other weights."""
    return likelihood(reply, (1 - share) * chances(reply, reply.sampler) + share * shares(other))


def change_in_words(change: SamplerChange, declared: Sampler) -> str:
    """Say how the sampler that fits differs from the one that was asked for."""
    fitted, parts = change.of(declared), []
    if fitted.temperature != declared.temperature:
        found, asked = fitted.temperature or 0, declared.temperature or 0
        is_twice = asked and abs(found - asked**2) < 0.25 * abs(asked - asked**2)
        parts.append(
            f"the temperature is about {found:.2g}, and not {asked:g}" + ", as if applied twice" * bool(is_twice)
        )
    if change.settings.items() >= _LLAMA_CPP.items():
        parts.append("llama.cpp's default cut-offs are applied: top-k 40, top-p 0.95 and min-p 0.05")
        declared = declared.but(**_LLAMA_CPP)
    before, after = (each.cut_offs | each.penalties for each in (declared, fitted))
    for name in (name for name in before | after if before.get(name) != after.get(name)):
        words = name.replace("_", " " if name.endswith("penalty") else "-")
        if name not in after:
            parts.append(f"the {words} of {before[name]:g} is ignored")
        elif name in before:
            parts.append(f"the {words} is about {after[name]:g}, and not {before[name]:g}")
        else:
            parts.append(f"a {words} of about {after[name]:g} is applied, which nobody asked for")
    return "; ".join(parts)
