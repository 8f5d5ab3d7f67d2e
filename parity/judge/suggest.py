"""Limits for a target whose dtype has no measured noise, from one of its runs."""

import math

import numpy as np

from parity.judge.checks import judged_matches, worst_stretch
from parity.judge.drift import Errors, Mask
from parity.judge.fingerprints import LOGIT_SCALE, MIN_Z, ROPE_THETA, Match, describe
from parity.judge.noise import any_noise
from parity.judge.scorecard import by_case
from parity.schema.codec import plain
from parity.schema.oracle import Oracle
from parity.schema.row import Limits

_HEADROOM = 1.5
_LEAST = 0.001
_BROKEN_DRIFT = 1.0
_OPAQUE_DRIFT = 0.4
"""A gross fault is not linear and matches no fingerprint, so an error as large as its own may be hiding one."""
_BROKEN_AGREEMENT = 0.7
_SUSPECT_R = 0.5
_CONSTANTS = (ROPE_THETA, "norm-epsilon", "attention-scale")
_USE_QUANTIZED = "name them in the target's `quantized`, which needs no limits"


def suggestion(oracle: Oracle, errors: Errors, dtype: str) -> str:
    """Return why a run without limits has no verdict, with limits to paste unless the run shows a fault."""
    lacking = f"the reference has no noise for dtype '{dtype}', so this target needs limits of its own."
    if doubts := _doubts(oracle, errors):
        return (
            f"{lacking} None are suggested, because this run may show a fault: {'; '.join(doubts)}.\n"
            f"Check the engine with `parity explain`. If it runs quantized weights, {_USE_QUANTIZED}."
        )
    table = ", ".join(f"{name} = {value:g}" for name, value in plain(_limits(oracle, errors)).items())
    return (
        f"{lacking}\nIf it runs quantized weights, {_USE_QUANTIZED}. Otherwise this run suggests:\n"
        f"  limits = {{ {table} }}\n"
        "If you trust the run, add that line to the target and have it reviewed: `parity revise --reason TEXT`."
    )


def evident_faults(oracle: Oracle, errors: Errors) -> list[Match]:
    """Return the fingerprints that show through an error of unknown size, the surest first."""
    if errors.drift() is None:
        return []
    groups = [np.ones(len(errors.lines), bool), *by_case(oracle, errors).values()]
    # Rounded weights act a little like a rescaled block or flatter logits, but not like another constant.
    evident = [
        match
        for match in _matches(oracle, errors, groups)
        if abs(match.z) > MIN_Z and (match.name in _CONSTANTS or abs(match.r) > _SUSPECT_R)
    ]
    return sorted(evident, key=lambda match: (match.name == LOGIT_SCALE, -abs(match.r)))


def _doubts(oracle: Oracle, errors: Errors) -> list[str]:
    doubts = [
        f"its error looks as if {describe(each.name, each.change)}" for each in evident_faults(oracle, errors)[:1]
    ]
    if (drift := errors.drift()) is not None and drift > _BROKEN_DRIFT:
        doubts.append(f"a drift of {drift:.2g} nats is more than quantization usually costs")
    elif drift is not None and drift > _OPAQUE_DRIFT:
        doubts.append(f"a drift of {drift:.2g} nats is large enough to hide a gross one")
    if drift is None and (agreement := float((errors.ranks == 0).mean())) < _BROKEN_AGREEMENT:
        doubts.append(f"only {agreement:.0%} of its tokens are the oracle's")
    return doubts


def _matches(oracle: Oracle, errors: Errors, groups: list[Mask]) -> list[Match]:
    drift = max(errors.drift(where) or 0 for where in groups)
    noise = any_noise(oracle).at(max(drift, _LEAST))
    return [match for where in groups for match in judged_matches(oracle, errors, noise, where, quantized=True)]


def _limits(oracle: Oracle, errors: Errors) -> Limits:
    """Return limits that this run would use about two thirds of."""
    cases, spans = list(by_case(oracle, errors).values()), errors.spans.values()
    gap = float(errors.gaps.max(initial=0))
    if (whole := errors.drift()) is None:
        return Limits(gap=_rounded_up(max(gap, 0.1)))
    sure = [match for match in _matches(oracle, errors, cases) if abs(match.z) >= MIN_Z / _HEADROOM]
    return Limits(
        drift=_rounded_up(max(errors.drift(where) or 0 for where in cases)),
        prompt_drift=_rounded_up(max(errors.drift(span) or 0 for span in spans)),
        stretch_drift=_rounded_up(max(worst_stretch(errors.squares[s], errors.counts[s])[1] or 0 for s in spans)),
        # Which tokens flip is chance, so one run's largest gap says little.
        gap=_rounded_up(max(gap, 3 * whole)),
        fingerprint=_rounded_up(max([0.2 * whole, *(match.size for match in sure)])),
    )


def _rounded_up(measured: float) -> float:
    """Return the value with headroom, rounded up to two digits."""
    value = min(max(_HEADROOM * measured, _LEAST), 1e6)
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
