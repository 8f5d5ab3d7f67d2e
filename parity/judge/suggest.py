"""Limits for a target whose dtype has no measured noise, from one of its runs."""

import numpy as np

from parity.judge.checks import worst_stretch
from parity.judge.constants import BROKEN_AGREEMENT, FROM_DRIFT, MARGIN, NEAR_TIE, OPAQUE_DRIFT, SUSPECT_R
from parity.judge.controls import rounded_up
from parity.judge.drift import Errors, Mask
from parity.judge.fingerprints import LEAST_FAULT, SURE_Z, Match, matches
from parity.judge.known_faults import CONSTANTS, INT8, LOGIT_SCALE, LOGPROB_SCALE
from parity.judge.noise import any_noise
from parity.judge.readings import Candidates, Confidence
from parity.judge.scorecard import by_case
from parity.store.records.codec import plain
from parity.store.records.oracle import Oracle
from parity.store.records.row import Limits

_LEAST, _MOST = 0.001, 1e6
"""The range of a limit that is worth writing down."""
_SCALES = {LOGIT_SCALE, LOGPROB_SCALE}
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
        if abs(match.z) > SURE_Z and (match.fault in CONSTANTS or abs(match.r) > SUSPECT_R)
    ]
    return sorted(evident, key=lambda match: (match.fault in _SCALES, -abs(match.r)))


def _doubts(oracle: Oracle, errors: Errors) -> list[str]:
    doubts = [f"its error looks as if {each.text}" for each in evident_faults(oracle, errors)[:1]]
    if (drift := errors.drift()) is not None and drift > OPAQUE_DRIFT:
        doubts.append(f"a drift of {drift:.2g} nats is large enough to hide a gross one")
    if drift is None and (agreement := float((errors.ranks == 0).mean())) < BROKEN_AGREEMENT:
        doubts.append(f"only {agreement:.0%} of its tokens are the oracle's")
    return doubts


def _matches(oracle: Oracle, errors: Errors, groups: list[Mask]) -> list[Match]:
    drift = max(errors.drift(where) or 0 for where in groups)
    noise = any_noise(oracle).at(max(drift, _LEAST))
    readings = Candidates(oracle, errors, noise), Confidence(oracle, errors, noise)
    return [
        each for where in groups for reading in readings for each in matches(reading, where) if each.fault is not INT8
    ]


def _limits(oracle: Oracle, errors: Errors) -> Limits:
    """Return limits that this run would use about two thirds of."""
    cases, spans = list(by_case(oracle, errors).values()), errors.spans.values()
    gap = float(errors.gaps.max(initial=0))
    if (whole := errors.drift()) is None:
        return Limits(gap=_with_margin(max(gap, NEAR_TIE[0])))
    sure = [match for match in _matches(oracle, errors, cases) if abs(match.z) >= SURE_Z / MARGIN]
    return Limits(
        drift=_with_margin(max(errors.drift(where) or 0 for where in cases)),
        prompt_drift=_with_margin(max(errors.drift(span) or 0 for span in spans)),
        stretch_drift=_with_margin(max(worst_stretch(errors.squares[s], errors.counts[s])[1] or 0 for s in spans)),
        # Which tokens flip is chance, so one run's largest gap says little.
        gap=_with_margin(max(gap, FROM_DRIFT["gap"] / MARGIN * whole)),
        fingerprint=_with_margin(max([LEAST_FAULT * whole, *(match.size for match in sure)])),
    )


def _with_margin(measured: float) -> float:
    return rounded_up(min(max(MARGIN * measured, _LEAST), _MOST))
