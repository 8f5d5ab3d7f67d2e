"""The log-probabilities that an engine lists with a reply, against the reference's."""

from dataclasses import replace

import numpy as np

from parity.judge.constants import DRIFT_PER_NOISE
from parity.judge.noise import drift_of
from parity.judge.replies.scored import ScoredReply
from parity.store.records.oracle import Floats

_OF_WHOLE_REPLY = 0.7
"""A whole reply's error scatters less than one position's, by this factor on its logarithm."""
_STEADY = 0.3


def logprob_errors(reply: ScoredReply) -> Floats:
    """Return the error at each position in nats, or NaN where the engine's list says nothing.

    Some engines list log-probabilities from before the sampler, and some from after it. The closer reading counts.
    """
    sampler = reply.sampler.over(reply.defaults)
    if sampler.penalties or np.isnan(reply.listed).all():
        return np.full(len(reply.ids), np.nan)
    readings = [_errors(reply, temperature) for temperature in {1, sampler.temperature or 1}]
    known = (~np.isnan(reply.listed[:, 0])).sum(axis=1) > (1 if sampler.cut_offs and sampler.temperature else 0)
    return np.where(known & reply.judged, min(readings, key=drift_of), np.nan)


def _errors(reply: ScoredReply, temperature: float) -> Floats:
    best = reply.logits.max(axis=1, keepdims=True)
    total = np.log((reply.sizes * np.exp((reply.logits - best) / temperature)).sum(axis=1, keepdims=True))
    errors = (reply.listed[:, 0] + total) * temperature - (reply.listed[:, 1] - best)
    counts = (~np.isnan(errors)).sum(axis=1)
    centred = errors - (np.nansum(errors, axis=1) / np.maximum(counts, 1))[:, None]
    spread = np.sqrt(np.nansum(centred**2, axis=1) / np.maximum(counts - 1, 1))
    # One log-probability rests on the sum over the groups, which is only about right.
    alone = np.maximum(np.abs(np.nansum(errors, axis=1)) / np.sqrt(2) - 0.02 * -np.expm1(-total[:, 0]), 0)
    return np.asarray(np.where(counts > 1, spread, alone))


def logprob_evidence(reply: ScoredReply, errors: Floats) -> tuple[float, float]:
    """Return the evidence in nats that this reply's errors are far too large, and that every reply's are somewhat so.

    A reply's positions share a cache, so they count as one sample.
    """
    if not (known := ~np.isnan(errors)).any():
        return 0, 0
    ratios = errors[known] / reply.rounding.level[known] / np.sqrt(DRIFT_PER_NOISE)
    unit = replace(reply.rounding, level=np.ones(1))
    of_worst = known.sum() * unit.chance(ratios.max().reshape(1, 1)).item()
    of_whole = unit.chance(np.array([[drift_of(ratios)]]), _OF_WHOLE_REPLY if known.sum() > 3 else 1).item()
    # If p is uniform, 1 / (p (1 - ln p)^2) has a mean of one, and so has k p^(k - 1).
    rarities = -np.log(np.minimum(2 * np.array([of_worst, of_whole]), 1))
    sudden = np.logaddexp.reduce(rarities - 2 * np.log1p(rarities)) - np.log(2)
    return float(sudden), float(np.log(_STEADY) + (1 - _STEADY) * rarities[1])
