"""Matching a run's error against the oracle's stored fingerprints. This needs no model."""

import dataclasses
import math

import numpy as np

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun, accounts_for, explained, ratio_limit
from parity.judge.fingerprints import SURE_Z, Match, matches
from parity.judge.known_faults import INT8
from parity.judge.readings import Candidates, Confidence
from parity.judge.suggest import evident_faults
from parity.store.records.oracle import Fingerprints

_PENALTIES = ("repetition", "presence", "frequency")
_WEAK_Z = SURE_Z - 1
_LEAST_R = 0.99
_PART_OF_INT8 = 0.2
_FAR = 2
_LEAST_R_OF_BEST = 0.7


@dataclasses.dataclass(frozen=True, slots=True)
class FingerprintMatch:
    match: Match
    share: float
    """Of the error beyond the noise."""
    is_whole: bool = False
    """It leaves little more than the noise, and its positions include some that failed."""

    @property
    def is_close(self) -> bool:
        """Whether it is whole, or leaves only as much as a fault does whose effect is not quite linear."""
        return self.is_whole or (self.share > 0 and abs(self.match.r) > _LEAST_R)

    @property
    def is_evident(self) -> bool:
        """Whether it would fail the gate. It may still say nothing of a far larger error in other prompts."""
        return self.match.deviations > SURE_Z

    @property
    def is_int8(self) -> bool:
        """Whether the error follows the way in which each weight happens to round, which nothing else resembles."""
        return self.match.fault is INT8 and self.share > 0 and self.match.z > SURE_Z and self.match.r > _PART_OF_INT8

    @property
    def cause(self) -> Cause:
        match = self.match
        evidence = (
            f"the error matches that fingerprint (r = {match.r:.2f}, z = {match.z:.1f}), "
            f"which accounts for {self.share:.0%} of what is beyond the noise"
        )
        if match.name in _PENALTIES:
            return Cause("sampler", f"a {match.name} penalty is applied to the log-probabilities", evidence)
        return Cause(match.fault.cause, match.text, evidence, match.name if match.fault.cause == "layer" else None)


def fingerprint_matches(run: RecordedRun) -> list[FingerprintMatch]:
    """Return how well the error matches each fingerprint, best first."""
    if not run.has_logprobs:
        return []
    found = matches_with(run, run.oracle.fingerprints)
    lines = run.oracle.fingerprints.positions if run.oracle.fingerprints else run.errors.lines
    found += [each for each in matches_with(run, _penalties(run)) if each.name in _PENALTIES and each.change > 0]
    covered = np.isin(run.errors.lines, lines)
    before, limit = run.ratio(covered), ratio_limit(run.noise, int(covered.sum()))
    # A slight likeness in most prompts says nothing of a large error in a few.
    worst = max(run.share_of_limit(run.errors.spans[index]) for index in run.failed)
    is_relevant = (covered & run.failed_positions).any() and not (before <= limit and worst > _FAR)
    results = []
    for match in sorted(found, key=lambda match: -abs(match.r)):
        after = before * math.sqrt(max(1 - match.r**2, 0))
        is_clear = abs(match.z) >= _WEAK_Z or abs(match.r) > _LEAST_R
        is_sure = is_relevant and is_clear and match.size > SURE_Z * match.lean
        share = explained(before, after) if is_sure else 0
        results.append(FingerprintMatch(match, share, share > 0 and accounts_for(before, after, limit)))
    return results


def suspected(run: RecordedRun) -> list[FingerprintMatch]:
    """Return the fault that shows through the error of quantization, for a target whose noise nobody has measured."""
    target = run.target
    if not run.oracle.has_floats or (run.bounds and not target.limits.drift):
        return []
    return [FingerprintMatch(each, each.r**2) for each in evident_faults(run.oracle, run.errors)[:1]]


def by_best_logprob(run: RecordedRun) -> list[Cause]:
    """CauseName the fingerprint that the best log-probability follows, for an engine that lists only one."""
    if not run.oracle.has_floats or run.errors.listed.max(initial=0) != 1:
        return []
    found = matches(Confidence(run.oracle, run.errors, run.noise), run.errors.listed > 0)
    sure = [match for match in found[:1] if abs(match.z) > SURE_Z and abs(match.r) > _LEAST_R_OF_BEST]
    return [FingerprintMatch(match, match.r**2).cause for match in sure]


def matches_with(run: RecordedRun, fingerprints: Fingerprints | None) -> list[Match]:
    oracle = dataclasses.replace(run.oracle, fingerprints=fingerprints)
    return matches(Candidates(oracle, run.errors, run.noise), run.errors.listed > 0)


def _penalties(run: RecordedRun) -> Fingerprints:
    """Return fingerprints of sampling penalties, which lower the candidates that have already occurred."""
    oracle = run.oracle
    lines = oracle.fingerprints.positions if oracle.fingerprints else np.arange(len(oracle.top_ids))
    slopes = np.zeros((len(_PENALTIES), *oracle.top_ids.shape))
    for prompt, span in zip(oracle.golden.prompts, oracle.spans, strict=True):
        ids = np.array(prompt.ids)
        for position, line in enumerate(range(span.start, span.stop)):
            counts = (oracle.top_ids[line, :, None] == ids[:position]).sum(axis=1)
            slopes[:, line] = np.isin(oracle.top_ids[line], prompt.prompt_ids) | (counts > 0), counts > 0, counts
    return Fingerprints(list(_PENALTIES), lines, -slopes[:, lines])
