"""Allowing for a token that rounding sends to another expert, where the reference's own routing is near a tie.

Such a flip moves the output many times as far as other rounding does. An error that a flip can explain is cut down to
just over the noise, and not left out, so that a fault at many such positions still fails the other checks.
"""

from dataclasses import replace

import numpy as np

from parity.judge.choices import most_by_rounding
from parity.judge.confidence import FEW, best_spread
from parity.judge.drift import Errors, Mask
from parity.judge.limits import Bounds
from parity.judge.scorecard import Place, Scorecard, by_case
from parity.judge.ties import CUT_TO, cut_down, reach_of_earlier
from parity.schema.oracle import Floats, Oracle

_CLEAR_FLIP = 3
"""An error counts as a flip from this multiple of the noise."""
_SPREAD_PER_MEAN, _SPREAD_PER_GAP = 1 / 2, 1 / 3
"""With few log-probabilities or none, the size of an error is told from its mean or from the chosen token's gap."""


def allow_for_flips(oracle: Oracle, errors: Errors, bounds: Bounds | None) -> Errors:
    """Return the errors with those that a flip can explain cut down, and with the tokens that flipped marked."""
    if bounds is None or bounds.ties is None:
        return errors
    noise, drift = bounds.noise.spread[errors.lines], np.sqrt(errors.squares / np.maximum(errors.counts, 1))
    if not bounds.measured:
        # Such limits are on the drift itself, so an error that has been cut down must fit them with its mean.
        noise = noise * _SPREAD_PER_MEAN
    sizes = np.fmax(errors.spread, np.maximum(_SPREAD_PER_MEAN * drift, _SPREAD_PER_GAP * errors.gaps))
    shares = cut_down(bounds.ties, errors.lines, sizes, noise)
    best: Floats = errors.best * shares
    if bounds.measured:
        # The best log-probability is also judged by itself, against a noise of its own, to which it must be cut.
        own_noise = best_spread(oracle, bounds.noise, errors.lines)
        best = errors.best * np.minimum(shares, cut_down(bounds.ties, errors.lines, np.abs(errors.best), own_noise))
    is_clear = (shares < 1) & (sizes > _CLEAR_FLIP * noise)
    # Where the two lists share no candidate, the error may be of any size, so the token still counts as another one.
    is_unrelated = (errors.listed > FEW) & ~errors.seen.any(axis=1)
    return replace(
        errors,
        nats=errors.nats * shares[:, None],
        ceilings=errors.ceilings * shares[:, None],
        gaps=errors.gaps * shares,
        best=best,
        ranks=np.where(is_clear & ~is_unrelated, 0, errors.ranks),
        flips=is_clear & (sizes > reach_of_earlier(bounds.ties)[errors.lines] + CUT_TO * noise),
    )


def check_flips(card: Scorecard, errors: Errors, bounds: Bounds) -> None:
    """Rounding may explain each flip, and still not explain how many there are."""
    if bounds.ties is None or errors.flips is None:
        return
    first = _first_of_each_prompt(card.oracle, errors)
    for case, where in by_case(card.oracle, errors).items():
        count, limit = (
            errors.flips[where & first].sum(),
            most_by_rounding(bounds.ties.chances[errors.lines[where & first]]),
        )
        card.check(
            "expert-flips", count, limit, Place(case), "{} tokens seem to have gone to other experts at near ties"
        )


def _first_of_each_prompt(oracle: Oracle, errors: Errors) -> Mask:
    """Return the positions of prompts that are not repeats within their case, since a repeat flips alike."""
    first: dict[tuple[str, tuple[int, ...]], int] = {}
    for index in errors.spans:
        prompt = oracle.golden.prompts[index]
        first.setdefault((prompt.case, tuple(prompt.prompt_ids)), index)
    return np.isin(errors.prompts, list(first.values()))
