"""Near ties in the routing of a mixture of experts, where rounding decides which expert gets a token.

Such a flip moves the output many times as far as other rounding does.
"""

from dataclasses import astuple, replace

import numpy as np

from parity.judge.constants import DRIFT_PER_NOISE, FLIP_CUT, FLIP_ROOM, FLOAT32_DRIFT, FLOAT32_HEADROOM
from parity.judge.drift import TINY, Errors
from parity.store.records.oracle import Floats, Ints, Oracle, Ties

_QUIET_FLOAT32 = FLOAT32_DRIFT / FLOAT32_HEADROOM / FLIP_CUT
"""Flips that are cut down from this noise leave the limit on float32 drift at its floor."""


def own_flips(ties: Ties) -> Floats:
    """Return the effect of a flip at each position that is near a tie. It may be another tie than the capture's."""
    return np.asarray(np.maximum(ties.own, _usual_flip(ties)) * (ties.chances > 0))


def anywhere(ties: Ties, positions: int) -> Ties:
    """Return the ties to expect along another text, where nobody has looked for them."""
    usual = ties.chances.mean(), _usual_flip(ties), np.sqrt((ties.earlier**2).mean())
    return Ties(*(np.full(positions, value) for value in usual))


def extended(ties: Ties, positions: int) -> Ties:
    """Return the ties of the first positions, followed by those to expect at the others."""
    rest = anywhere(ties, positions - len(ties.chances))
    return Ties(*(np.concatenate(pair) for pair in zip(astuple(ties), astuple(rest), strict=True)))


def _usual_flip(ties: Ties) -> float:
    flips = ties.own[ties.own > 0]
    return float(np.sqrt((flips**2).mean())) if flips.size else 0


def reach(ties: Ties) -> Floats:
    """Return the error in nats that flips can explain at each position."""
    return np.asarray(np.hypot(FLIP_ROOM * own_flips(ties), FLIP_CUT * ties.earlier))


def cut_down(ties: Ties, lines: Ints | slice, sizes: Floats, noise: Floats | float) -> Floats:
    """Return the share of each error that counts in a sum. That is all of it, unless flips can explain its size."""
    cut = FLIP_CUT * noise
    is_explained = (sizes > cut) & (sizes <= cut + reach(ties)[lines])
    return np.where(is_explained, cut / np.where(is_explained, sizes, 1), 1.0)


def less_flips(errors: Errors, ties: Ties | None, spread: Floats) -> Errors:
    """Return an engine's errors with those that a flip can explain cut down. `spread` is the oracle's noise."""
    if ties is None:
        return errors
    drift = np.sqrt(errors.squares / np.maximum(errors.counts, 1))
    shares = cut_down(ties, errors.lines, np.fmax(errors.spread, drift / DRIFT_PER_NOISE), spread[errors.lines])
    nats, ceilings, floors = (each * shares[:, None] for each in (errors.nats, errors.ceilings, errors.floors))
    gaps, best = errors.gaps * shares, errors.best * shares
    return replace(errors, nats=nats, ceilings=ceilings, floors=floors, gaps=gaps, best=best)


def without_flips(oracle: Oracle, dtype: str) -> Floats:
    """Return the reference's own errors with its flips cut down, so that they do not widen the limits everywhere."""
    runs = oracle.noise[dtype].astype(np.float64)
    for run in runs if dtype in oracle.ties else ():
        sizes = run.std(axis=1, ddof=1)
        # In float32 a flip stands out however far back it was, so it can disturb most of the positions.
        usual = np.clip(np.nanmedian(sizes), TINY, _QUIET_FLOAT32 if dtype == "float32" else None)
        run *= cut_down(oracle.ties[dtype], slice(None), sizes, usual)[:, None]
    return runs
