"""How often rounding makes an engine choose another token than the oracle's."""

import math
from collections.abc import Iterator

import numpy as np

from parity.judge.drift import Errors, Mask
from parity.judge.limits import Bounds
from parity.schema.oracle import Floats, Oracle

_TEMPERATURE = math.sqrt(6) / math.pi
"""Taking the best of logits with noise of one nat is much like sampling at this temperature."""
_UNLISTED = 3
"""All the tokens outside the oracle's list count as this many of its last one."""
_LEAST_OTHER, _LEAST_UNLISTED = 0.05, 0.01
"""The least chances, which leave room for bursts of noise."""
_GAP_IN_NOISES = 4
_SURPRISE = math.log(100_000)
_TILTS = np.geomspace(0.05, 20, 16)[:, None]


def other_choices(oracle: Oracle, errors: Errors, bounds: Bounds) -> Iterator[tuple[str, Mask, Floats]]:
    """Yield each kind of other token in words, where the engine chose one, and the chance that rounding does so."""
    level = bounds.noise.level if bounds.measured else bounds.drift
    level = max(level, (bounds.own.gap or 0) / _GAP_IN_NOISES)
    spread = bounds.noise.spread[errors.lines, None] * level / bounds.noise.level
    logprobs = oracle.top_logprobs[errors.lines]
    weights = np.exp((logprobs - logprobs[:, :1]) / (_TEMPERATURE * spread))
    unlisted, width = _UNLISTED * weights[:, -1], logprobs.shape[1]
    total = weights.sum(axis=1) + unlisted
    yield f"outside the oracle's top {width}", errors.ranks == width, np.maximum(unlisted / total, _LEAST_UNLISTED)
    yield "not the oracle's best", errors.ranks > 0, np.maximum(1 - 1 / total, _LEAST_OTHER)


def most_by_rounding(chances: Floats) -> float:
    """Return a count that events with these chances pass less than once in 100,000 runs, by Chernoff's bound."""
    return float(((np.log1p(chances * np.expm1(_TILTS)).sum(axis=1) + _SURPRISE) / _TILTS[:, 0]).min())
