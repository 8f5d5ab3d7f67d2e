"""How close an engine's distributions are to the oracle's. These figures are reported, and decide nothing."""

from dataclasses import dataclass

import numpy as np

from parity.judge.drift import errors_of
from parity.store.records.oracle import Oracle
from parity.store.records.receipt import Receipt
from parity.store.records.trace import Output

_LEAST_PROBABILITY = 1e-6
"""The rest of the vocabulary counts as at least this likely, since a float32 sum cannot resolve less."""


@dataclass(frozen=True, slots=True)
class Agreement:
    kl: float | None
    """The mean KL divergence from the oracle to the engine, in nats. None without log-probabilities."""
    top1: float | None
    """The share of the judged positions at which both chose the same token. None if none was judged."""


def agreement(oracle: Oracle, receipt: Receipt) -> Agreement:
    """Return the run's figures. Those of a quantized target are what its weights cost against the original ones."""
    judgement = receipt.judgement
    if judgement.quality:
        return Agreement(judgement.quality.kl, judgement.quality.top1)
    judged = sum(result.judged for result in judgement.prompts)
    differing = sum(each.position < result.judged for result in judgement.prompts for each in result.divergences)
    outputs = {stored.index: Output.restored(stored) for stored in receipt.outputs}
    return Agreement(kl_divergence(oracle, outputs), 1 - differing / judged if judged else None)


def kl_divergence(oracle: Oracle, outputs: dict[int, Output]) -> float | None:
    """Return the mean over the positions, taking the oracle's candidates one by one and all other tokens as one.

    A candidate that the engine did not list counts as being as likely as it could be, so this is a lower bound.
    """
    errors = errors_of(oracle, outputs)
    if not (known := errors.listed > 1).any():
        return None
    logprobs = oracle.top_logprobs[errors.lines[known]].astype(np.float64)
    p, q = (np.exp(np.minimum(each, 0)) for each in (logprobs, logprobs + errors.nats[known]))
    p, q = (np.column_stack([each, np.maximum(1 - each.sum(axis=1), _LEAST_PROBABILITY)]) for each in (p, q))
    p, q = (np.maximum(each, np.finfo(np.float64).tiny) for each in (p, q))
    # The last two terms sum to zero, but keep each token's part positive when the sums are rounded.
    return float((p * (np.log(p) - np.log(q)) - p + q).sum(axis=1).mean())
