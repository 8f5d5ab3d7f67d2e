"""What the best log-probability shows by itself, for an engine that lists too few to compare with each other."""

import math

import numpy as np

from parity.judge.drift import Errors, Mask
from parity.judge.fingerprints import LOGIT_SCALE, Match, projected, slopes_at
from parity.judge.noise import Noise, drift_of
from parity.schema.oracle import Floats, Ints, Oracle

FEW = 4
"""With up to this many log-probabilities at a position, the best is also judged by itself."""
_LEAST_VARIANCE = 0.05
_TAIL_DEPTH = 2
"""About how many nats the tokens outside the oracle's list lie below its last one."""
_QUIETEST = 0.15


def has_few(errors: Errors) -> Mask:
    return np.asarray(np.isfinite(errors.best) & (errors.listed <= min(FEW, errors.seen.shape[1] - 1)))


def confidence_noise(oracle: Oracle, errors: Errors, noise: Noise, where: Mask) -> float:
    """Return the error of the best log-probability as a multiple of the reference's own."""
    lines = errors.lines[where]
    spread = best_spread(oracle, noise, lines)
    own = max([1, *(drift_of(run) for run in _own_errors(oracle, noise, lines) / spread)])
    return drift_of(errors.best[where] / spread) / own


def confidence_matches(oracle: Oracle, errors: Errors, noise: Noise, where: Mask) -> list[Match]:
    """Project the error of the best log-probability on each fingerprint."""
    if not where.any():
        return []
    names, slopes, covered = slopes_at(oracle, errors, where)
    if not covered.any():
        return []
    lines = errors.lines[covered]
    logprobs, spread = oracle.top_logprobs[lines], best_spread(oracle, noise, lines)
    # An engine may also scale its log-probabilities after the softmax, which moves the best one the other way.
    effects = np.concatenate([normalized(names, slopes, logprobs)[:, :, 0], logprobs[None, :, 0]])
    found, directions, runs = (
        (values / spread)[..., None] for values in (errors.best[covered], effects, _own_errors(oracle, noise, lines))
    )
    return projected([*names, LOGIT_SCALE], found, directions, runs, math.sqrt(len(lines)), drift_of(spread), _QUIETEST)


def normalized(names: list[str], slopes: Floats, logprobs: Floats) -> Floats:
    """Turn centred slopes into those of log-probabilities, whose probabilities still add up to one."""
    shares = np.exp(logprobs)
    moved = (slopes * shares).sum(axis=2)
    scale = names.index(LOGIT_SCALE)
    moved[scale] += np.maximum(1 - shares.sum(axis=1), 0) * (slopes[scale, :, -1] - _TAIL_DEPTH)
    return np.asarray(slopes - moved[:, :, None])


def best_spread(oracle: Oracle, noise: Noise, lines: Ints) -> Floats:
    """Return the error to expect of the best log-probability. Noise hardly moves that of a token that is certain."""
    shares = np.exp(oracle.top_logprobs[lines].astype(np.float64))
    variance = (1 - shares[:, 0]) ** 2 + (shares[:, 1:] ** 2).sum(axis=1)
    return np.asarray(noise.spread[lines] * np.sqrt(variance + _LEAST_VARIANCE))


def _own_errors(oracle: Oracle, noise: Noise, lines: Ints) -> Floats:
    """[run, position]: the errors of the reference's own best log-probability, at the level of `noise`."""
    logprobs = oracle.top_logprobs[lines]
    errors = (noise.runs[:, lines] + noise.offsets[:, lines, None]) * noise.spread[lines, None]
    return np.asarray(np.minimum((logprobs + errors).max(axis=2), 0) - logprobs[:, 0])
