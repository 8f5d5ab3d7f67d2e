"""How far the flips of near ties in routing can move each position."""

import numpy as np

from parity.schema.oracle import Floats, Ints, Oracle, Ties

CUT_TO = 1.6
"""An error that flips can explain counts as this multiple of the noise, which is too much for a whole case."""
_OWN_ROOM, _EARLIER_ROOM = 2.5, 1.5
_USUAL_FLIP = 0.75
"""An engine may flip another tie than the reference did, so every tie is allowed this quantile of the flips' sizes."""
_TINY, _MOST_IN_FLOAT32 = 1e-9, 3e-5


def reach_of_earlier(ties: Ties) -> Floats:
    """Return the error in nats that the flips of earlier tokens can explain at each position."""
    return _EARLIER_ROOM * ties.earlier


def reach(ties: Ties) -> Floats:
    """Return the error in nats that any flips can explain at each position."""
    is_tie = ties.chances > 0
    usual = np.quantile(ties.own[is_tie], _USUAL_FLIP) if is_tie.any() else 0
    return np.asarray(np.hypot(_OWN_ROOM * np.maximum(ties.own, usual) * is_tie, reach_of_earlier(ties)))


def cut_down(ties: Ties, lines: Ints | slice, sizes: Floats, noise: Floats | float) -> Floats:
    """Return the share of each error that counts. That is all of it, unless flips can explain its size."""
    cut = CUT_TO * noise
    is_explained = (sizes > cut) & (sizes <= cut + reach(ties)[lines])
    return np.where(is_explained, cut / np.where(is_explained, sizes, 1), 1.0)


def without_flips(oracle: Oracle, dtype: str) -> Floats:
    """Return the reference's own errors with its flips cut down, so that they do not widen the limits everywhere."""
    runs = oracle.noise[dtype].astype(np.float64)
    for run in runs if dtype in oracle.ties else ():
        sizes = run.std(axis=1, ddof=1)
        # In float32 a flip stands out however far back it was, so it can disturb most of the positions.
        usual = np.clip(np.nanmedian(sizes), _TINY, _MOST_IN_FLOAT32 if dtype == "float32" else None)
        run *= cut_down(oracle.ties[dtype], slice(None), sizes, usual)[:, None]
    return runs
