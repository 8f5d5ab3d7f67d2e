"""What the reference's scores of an engine's own text show about the cause. This needs no model."""

import numpy as np

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun, explained
from parity.judge.fingerprints import slopes_at

_WITHIN_NOISE = 1.25
_SIZES = (0.5, 0.7, 1, 1.4, 2)
_LEAST_SHARE = 0.5
"""Flips show an error only roughly, and a large fault is not linear, so more than this cannot be asked."""


def by_direction(run: RecordedRun) -> list[Cause]:
    """CauseName the known fault that the flips follow, if it accounts for most of what is beyond the noise."""
    sample, case = run.own_text, _largest_case(run)
    if not (sample and case and sample.directions[case]):
        return []
    choices, where = sample.choices, sample.cases[case] & sample.first_copies
    found = max((match for _, match in sample.directions[case]), key=lambda match: match.deviations)
    if found.deviations <= sample.direction_limit(case):
        return []
    names, slopes, _ = slopes_at(sample.oracle, sample.errors, where)
    after = choices.level(where, np.multiply.outer(_SIZES, found.slope * slopes[names.index(found.name)]))
    if after > _WITHIN_NOISE and explained(choices.level(where), after) < _LEAST_SHARE:
        return []
    evidence = (
        f"the engine's {int((sample.errors.ranks[where] > 0).sum())} flips follow that fault's fingerprint "
        f"(z = {abs(found.z):.1f}). Beside it, they show {after:.2g} times the noise of {run.target.dtype}"
    )
    return [Cause(found.fault.cause, found.text, evidence)]


def flips_in_words(run: RecordedRun) -> str | None:
    """Say how noisy a scored run's choices are, for a failure that no direction explains."""
    sample, case = run.own_text, _largest_case(run)
    if not (sample and case):
        return None
    where = sample.cases[case] & sample.first_copies
    ranks = sample.errors.ranks[where]
    flips = f"the engine left the reference's best token at {(ranks > 0).sum()} of {len(ranks)} positions"
    if (level := sample.choices.level(where)) <= _WITHIN_NOISE:
        return f"{flips}, which fit no known fault. Most are near-ties, so the fault may strike at only a few positions"
    return (
        f"{flips}, as {level:.2g} times the noise of {run.target.dtype} would, and no known fault's direction accounts "
        "for that. Weights of lower precision or a damaged block look like this. Log-probabilities would show more"
    )


def _largest_case(run: RecordedRun) -> str | None:
    """Return the largest of the cases that failed."""
    cases = run.own_text.cases if run.own_text else {}
    failed = {problem.case for problem in run.problems}
    return max((case for case in cases if case in failed), key=lambda case: cases[case].sum(), default=None)
