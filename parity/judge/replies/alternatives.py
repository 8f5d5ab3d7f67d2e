"""The faults that every reply is weighed against. They need nothing but the reference's own logits."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from parity.judge.replies.band import Band
from parity.judge.replies.scored import chances, shares, weights_of
from parity.store.records.oracle import Floats

NO_CUT_OFFS: dict[str, float] = {"top_k": 0, "top_p": 1, "min_p": 0}
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


@dataclass(frozen=True, slots=True)
class ReplyFault:
    name: str
    words: str
    """How a pass names it. `{}` stands for the size."""
    sizes: tuple[float, ...]
    """The slightest comes first."""
    chances: Callable[[Band, float], Floats | None]
    """The chance of each column under this fault, or None if it means nothing for this reply."""


def with_settings(band: Band, **settings: float) -> Floats:
    return chances(band.reply, band.reply.sampler.but(**settings))


def _heated(band: Band, factor: float) -> Floats | None:
    temperature = band.reply.sampler.temperature
    return with_settings(band, temperature=temperature * factor) if temperature else None


def _cut(name: str, *, is_floor: bool = False) -> Callable[[Band, float], Floats | None]:
    def tighter(band: Band, size: float) -> Floats | None:
        declared = band.reply.sampler.cut_offs.get(name)
        is_new = declared is None or (size > declared if is_floor else size < declared)
        return with_settings(band, **{name: size}) if is_new and not band.reply.is_greedy else None

    return tighter


def _penalty(name: str) -> Callable[[Band, float], Floats | None]:
    return lambda band, size: with_settings(band, **{name: size})


def _without_cut_offs(band: Band, share: float) -> Floats | None:
    if band.reply.is_greedy or not band.reply.sampler.cut_offs:
        return None
    return (1 - share) * band.usual + share * with_settings(band, **NO_CUT_OFFS)


def _without_penalties(band: Band, _: float) -> Floats | None:
    return with_settings(band, **NO_PENALTIES) if band.reply.sampler.penalties else None


def _blurred(band: Band, nats: float) -> Floats | None:
    is_seen = band.reply.is_greedy and nats > band.reply.rounding.level.min()
    return with_settings(band, temperature=nats, **NO_CUT_OFFS) if is_seen else None


def _sometimes_best(band: Band, share: float) -> Floats | None:
    best = band.usual == band.usual.max(axis=1, keepdims=True)
    return None if band.reply.is_greedy else (1 - share) * band.usual + share * shares(best * 1.0)


def _sometimes_wild(band: Band, share: float) -> Floats:
    wild = weights_of(band.reply, band.reply.logits, max(2 * (band.reply.sampler.temperature or 0), 1))
    return (1 - share) * band.usual + share * wild


def _junk(band: Band, one_in: float) -> Floats:
    """Every column is as likely as any other, which covers a rare token as well as a common one out of place."""
    return (1 - 1 / one_in) * band.usual + shares(np.sign(band.reply.sizes)) / one_in


def _other_model(band: Band, strength: float) -> Floats | None:
    """Another model is less sure where this one is sure, and surer where it is not."""
    if band.reply.is_greedy:
        return None
    sureness = band.usual.max(axis=1, keepdims=True)
    return shares(band.usual ** np.exp(strength * (0.5 - sureness)))


_PERCENT_OFF = (3, 5, 8, 12, 20, 30, 50)
HOTTER = ReplyFault("hotter", "a temperature {}% off", _PERCENT_OFF, lambda band, size: _heated(band, 1 + size / 100))
COLDER = ReplyFault("colder", HOTTER.words, _PERCENT_OFF, lambda band, size: _heated(band, 1 / (1 + size / 100)))
BLURRED = ReplyFault("logit-error", "logits that are {} nats off", (0.003, 0.01, 0.03, 0.1, 0.3, 1), _blurred)
UNCUT = ReplyFault("no-cut-offs", "a cut-off that is ignored", (0.3, 1), _without_cut_offs)
JUNK = ReplyFault("junk", "one junk token in {}", (10_000, 500, 30), _junk)
REPLY_FAULTS = (
    HOTTER,
    COLDER,
    BLURRED,
    ReplyFault("top-k", "a hidden top-k of {}", (64, 40, 20, 5), _cut("top_k")),
    ReplyFault("top-p", "a hidden top-p of {}", (0.99, 0.95, 0.9, 0.7, 0.4), _cut("top_p")),
    ReplyFault("min-p", "a hidden min-p of {}", (0.01, 0.05, 0.3), _cut("min_p", is_floor=True)),
    UNCUT,
    ReplyFault("repetition-penalty", "a repetition penalty of {}", (1.02, 1.05, 1.1), _penalty("repetition_penalty")),
    ReplyFault("presence-penalty", "", (0.4,), _penalty("presence_penalty")),
    ReplyFault("no-penalties", "a penalty that is ignored", (1,), _without_penalties),
    ReplyFault("sometimes-best", "", (0.1, 0.5), _sometimes_best),
    ReplyFault("sometimes-wild", "", (0.03, 0.3), _sometimes_wild),
    ReplyFault("other-model", "", (0.3, 0.8), _other_model),
    JUNK,
)
"""Those without words name no fault. They catch tokens whose ranks are spread in some other way than they should be."""
