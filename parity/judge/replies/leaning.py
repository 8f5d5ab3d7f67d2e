"""Whether a reply's log-probabilities lean toward one fault. That shows a fault which is hardly larger than rounding.

Let rounding point in any of n directions alike. The chance that a fault which is not there leaves only a share s of the
squared errors is then below s^((n - 1) / 2). For such a chance p, the mean of p^-0.75 / 4 is at most one.
"""

import math

import numpy as np

from parity.judge.replies.logprobs import logprob_errors
from parity.judge.replies.scored import ScoredReply
from parity.store.records.oracle import Floats

_DIRECTIONS_A_POSITION, _MOST_DIRECTIONS = 0.5, 16
"""Far fewer than the errors, since all the positions of a reply see the same rounded image."""


def lean(usual: ScoredReply, faulty: ScoredReply) -> tuple[float, float]:
    """Return the evidence for a fault and that against it, in nats. `faulty` is the same reply, scored with it."""
    squares = np.square([logprob_errors(usual), logprob_errors(faulty)])
    squares = squares[:, squares.sum(axis=0) > 0]
    directions = min(_DIRECTIONS_A_POSITION * squares.shape[1], _MOST_DIRECTIONS)
    if directions <= 1:
        return 0, 0
    without, with_fault = np.maximum((squares / squares.sum(axis=0)).sum(axis=1), 1e-9)
    nats = 0.75 * (directions - 1) / 2 * math.log(without / with_fault)
    return nats - math.log(4), -nats - math.log(4)


def signed_errors(reply: ScoredReply) -> Floats:
    """Return the error of each listed log-probability against the others of its position, as one vector."""
    errors = reply.listed[:, 0] - reply.listed[:, 1]
    counts = np.maximum((~np.isnan(errors)).sum(axis=1, keepdims=True), 1)
    return np.asarray(np.nan_to_num(errors - np.nansum(errors, axis=1, keepdims=True) / counts)[reply.judged].ravel())
