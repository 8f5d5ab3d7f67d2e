"""What the reference's scores of an engine's own text show about the cause. This needs no model."""

from parity.explain.causes import Cause, Name
from parity.explain.recorded_run import RecordedRun, explained
from parity.judge.own_text import DIRECTION_Z, REPETITION, ScoredCase

_NAMES: dict[str, Name] = {
    "rope-theta": "rope-theta",
    "norm-epsilon": "norm-epsilon",
    "attention-scale": "attention-scale",
    REPETITION: "sampler",
}
_WITHIN_NOISE = 1.25
_LEAST_SHARE = 0.5
"""Flips show an error only roughly, and a large fault is not linear, so more than this cannot be asked."""


def by_direction(run: RecordedRun) -> list[Cause]:
    """Name the known fault that the flips follow, if it accounts for most of what is beyond the noise."""
    if (case := _largest_case(run)) is None:
        return []
    before = case.margins.level(case.ranks)
    for found in case.directions()[:1]:
        after = case.level_without(found)
        if abs(found.z) > DIRECTION_Z and (after <= _WITHIN_NOISE or explained(before, after) >= _LEAST_SHARE):
            evidence = (
                f"the engine's {int((case.ranks > 0).sum())} flips follow that fault's fingerprint "
                f"(z = {abs(found.z):.1f}). Beside it, they show {after:.2g} times the noise of {run.target.dtype}"
            )
            return [Cause(_NAMES[found.name], found.text, evidence)]
    return []


def flips_in_words(run: RecordedRun) -> str | None:
    """Say how noisy a scored run's choices are, for a failure that no direction explains."""
    if (case := _largest_case(run)) is None:
        return None
    flips = f"the engine left the reference's best token at {(case.ranks > 0).sum()} of {len(case.ranks)} positions"
    if (level := case.margins.level(case.ranks)) <= _WITHIN_NOISE:
        return f"{flips}, which fit no known fault. Most are near-ties, so the fault may strike at only a few positions"
    return (
        f"{flips}, as {level:.2g} times the noise of {run.target.dtype} would, and no known fault's direction accounts "
        "for that. Weights of lower precision or a damaged block look like this. Log-probabilities would show more"
    )


def _largest_case(run: RecordedRun) -> ScoredCase | None:
    """Return the largest of the cases that failed."""
    failed = {problem.case for problem in run.problems}
    cases = [case for case in run.own_text.cases if case.name in failed] if run.own_text else []
    return max(cases, key=lambda case: len(case.ranks), default=None)
