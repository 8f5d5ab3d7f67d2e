"""Limits for a quantized target, from one of its runs."""

import math

from parity.judge.checks import judged_matches, worst_stretch
from parity.judge.drift import Errors
from parity.judge.fingerprints import MIN_Z, describe
from parity.judge.noise import any_noise
from parity.judge.scorecard import by_case
from parity.schema.codec import plain
from parity.schema.oracle import Oracle
from parity.schema.row import Limits

_HEADROOM = 1.5
_LEAST = 0.001
_BROKEN_DRIFT = 1.0
_SUSPECT_R = 0.5


def suggest(oracle: Oracle, errors: Errors) -> tuple[Limits, list[str]]:
    """Return limits that this run would use about two thirds of, and any reasons to doubt the run."""
    cases = by_case(oracle, errors).values()
    gap = float(errors.gaps.max(initial=0))
    if (whole := errors.drift()) is None:
        return Limits(gap=_rounded_up(max(gap, 0.1))), []
    drift = max(errors.drift(where) or 0 for where in cases)
    noise = any_noise(oracle).at(max(drift, _LEAST))
    found = [match for where in cases for match in judged_matches(oracle, errors, noise, where, quantized=True)]
    sure = [match for match in found if abs(match.z) >= MIN_Z / _HEADROOM]
    spans = errors.spans.values()
    limits = Limits(
        drift=_rounded_up(drift),
        prompt_drift=_rounded_up(max(errors.drift(span) or 0 for span in spans)),
        stretch_drift=_rounded_up(max(worst_stretch(errors.squares[s], errors.counts[s])[1] or 0 for s in spans)),
        # Which tokens flip is chance, so one run's largest gap says little.
        gap=_rounded_up(max(gap, 3 * whole)),
        fingerprint=_rounded_up(max([0.2 * whole, *(match.size for match in sure)])),
    )
    doubts = [f"a drift of {whole:.2g} nats is more than quantization usually costs"] if whole > _BROKEN_DRIFT else []
    if fault := next((match for match in sure if abs(match.r) > _SUSPECT_R and abs(match.z) > MIN_Z), None):
        doubts.append(f"its error looks as if {describe(fault.name, fault.change)}")
    return limits, doubts


def suggestion(oracle: Oracle, errors: Errors, dtype: str) -> str:
    limits, doubts = suggest(oracle, errors)
    table = ", ".join(f"{name} = {value:g}" for name, value in plain(limits).items())
    return (
        f"the reference has no noise for dtype '{dtype}', so this target needs limits of its own. This run suggests:\n"
        f"  limits = {{ {table} }}\n"
        + "".join(f"Check the engine first: {doubt}.\n" for doubt in doubts)
        + "If you trust the run, add that line to the target and have it reviewed: `parity revise --reason TEXT`."
    )


def _rounded_up(measured: float) -> float:
    """Return the value with headroom, rounded up to two digits."""
    value = min(max(_HEADROOM * measured, _LEAST), 1e6)
    step = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{math.ceil(value / step) * step:.2g}")
