"""What the error resembles: a stored fingerprint, or the noise of a narrower dtype. This needs no model."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from parity.explain.recorded_run import RecordedRun, accounts_for, explained, ratio_limit
from parity.judge.drift import Mask
from parity.judge.fingerprints import SURE_Z, Match, matches, slopes_at
from parity.judge.known_faults import INT8
from parity.judge.noise import drift_of, noise_of
from parity.judge.readings import Candidates, Confidence
from parity.judge.suggest import evident_faults
from parity.store.records.judgement import Cause
from parity.store.records.oracle import QUANTIZED, Fingerprints, Floats

_PENALTIES = ("repetition", "presence", "frequency")
_WEAK_Z = SURE_Z - 1
_LEAST_R = 0.99
_PART_OF_INT8 = 0.2
_FAR = 2
_LINEAR_LENGTH = 1024
"""Beyond this, a large fault of RoPE turns keys so far that its effect stops growing with its size."""
_LEAST_R_OF_BEST = 0.7
COARSER = {"float32": ("float16", "bfloat16"), "float16": ("bfloat16",)}
_GRIDS = {"bfloat16": 2.0**-6, "float16": 2.0**-9}
"""Every value of 2 or more in that dtype is a multiple of this."""
_WITHIN_NOISE = 1.25
_SIZES = (0.5, 0.7, 1, 1.4, 2)
_LEAST_SHARE = 0.5
"""Flips show an error only roughly, and a large fault is not linear, so more than this cannot be asked."""


@dataclasses.dataclass(frozen=True, slots=True)
class FingerprintMatch:
    match: Match
    share: float
    """Of the error beyond the noise."""
    is_whole: bool = False
    """It leaves little more than the noise, and its positions include some that failed."""
    in_short_prompts: Match | None = None

    @property
    def change(self) -> float:
        """The fault's size. Where short prompts alone fit better, a long one would make it seem too small."""
        short = self.in_short_prompts
        is_better = short and short.deviations > SURE_Z and abs(short.r) > abs(self.match.r)
        return short.change if short and is_better else self.match.change

    @property
    def text(self) -> str:
        return self.match.fault.describe(self.change)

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
        return Cause(match.fault.cause, self.text, evidence, match.name if match.fault.cause == "layer" else None)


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
    short = {each.name: each for each in matches_with(run, run.oracle.fingerprints, run.lengths < _LINEAR_LENGTH)}
    results = []
    for match in sorted(found, key=lambda match: -abs(match.r)):
        after = before * math.sqrt(max(1 - match.r**2, 0))
        is_clear = abs(match.z) >= _WEAK_Z or abs(match.r) > _LEAST_R
        is_sure = is_relevant and is_clear and match.size > SURE_Z * match.lean
        share = explained(before, after) if is_sure else 0
        is_whole = share > 0 and accounts_for(before, after, limit)
        results.append(FingerprintMatch(match, share, is_whole, short.get(match.name)))
    return results


def suspected(run: RecordedRun) -> list[FingerprintMatch]:
    """Return the fault that shows through the error of quantization, for a target whose noise nobody has measured."""
    target = run.target
    if not run.oracle.has_floats or (run.bounds and not target.limits.drift):
        return []
    return [FingerprintMatch(each, each.r**2) for each in evident_faults(run.oracle, run.errors)[:1]]


def by_best_logprob(run: RecordedRun) -> list[Cause]:
    """Name the fingerprint that the best log-probability follows, for an engine that lists only one."""
    if not run.oracle.has_floats or run.errors.listed.max(initial=0) != 1:
        return []
    found = matches(Confidence(run.oracle, run.errors, run.noise), run.errors.listed > 0)
    sure = [match for match in found[:1] if abs(match.z) > SURE_Z and abs(match.r) > _LEAST_R_OF_BEST]
    return [FingerprintMatch(match, match.r**2).cause for match in sure]


def matches_with(run: RecordedRun, fingerprints: Fingerprints | None, where: Mask | bool = True) -> list[Match]:
    oracle = dataclasses.replace(run.oracle, fingerprints=fingerprints)
    return matches(Candidates(oracle, run.errors, run.noise), (run.errors.listed > 0) & where)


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


def lower_precision(run: RecordedRun, *, on_size_alone: bool) -> Iterator[Cause]:
    """Yield a cause if the error is a narrower dtype's noise. `on_size_alone` also accepts weak evidence."""
    claimed = run.target.dtype
    if QUANTIZED in run.oracle.noise:
        return  # its own rounding is coarser than any dtype's
    for dtype in COARSER.get(claimed, ()):
        noise = noise_of(run.oracle, dtype) if run.has_logprobs else None
        if not noise:
            continue
        ratios = run.errors.spread / noise.spread[run.errors.lines]
        ratio = drift_of(ratios)
        if ratio > ratio_limit(noise, len(ratios)):
            continue
        size = f"the error is {ratio:.2g} times the reference's own noise in {dtype}"
        summary = f"the engine computes in {dtype}, and the target says {claimed}"
        is_even = on_size_alone and _is_even(ratios, noise.held_out)
        # Large float16 logits lie on bfloat16's grid too, so the grid alone shows only that they are not float32.
        if (claimed == "float32" or is_even) and _on_grid(run, _GRIDS[dtype]):
            yield Cause("precision", summary, f"{size}, and the engine's logits are {dtype} numbers")
        elif on_size_alone and _rounds_alike(run, dtype):
            yield Cause("precision", summary, f"{size}, and it errs in the same directions")
        elif is_even and dtype == "float16":
            summary = "part of the path has about the precision of float16, as TF32 or a 16-bit KV cache has"
            yield Cause("precision", summary, f"{size}, spread as rounding is, and it matches no known fault")
        else:
            continue
        return


def evident_dtype(run: RecordedRun) -> str:
    """Return the target's dtype, or bfloat16 if it names a finer one and the engine's logits are bfloat16 numbers."""
    is_coarser = run.target.dtype in ("float32", "float16") and _on_grid(run, _GRIDS["bfloat16"])
    return "bfloat16" if is_coarser else run.target.dtype


def _on_grid(run: RecordedRun, step: float) -> bool:
    """Return whether most differences between the top logits are multiples of `step`."""
    rows = np.concatenate([output.top_logprobs[:, :3] for output in run.outputs.values()]).astype(np.float64)
    steps = (rows[:, :1] - rows[:, 1:])[np.isfinite(rows).all(axis=1) & (rows[:, -1] < 0)] / step
    return steps.size >= 16 and bool((np.abs(steps - np.rint(steps)) < 0.02).mean() > 0.5)


def _rounds_alike(run: RecordedRun, dtype: str) -> bool:
    """Return whether the error follows the reference's own rounding error in `dtype`."""
    runs = np.nan_to_num(run.oracle.noise[dtype].astype(np.float64))
    fingerprints = Fingerprints([dtype] * len(runs), np.arange(runs.shape[1]), runs)
    return any(match.name == dtype and match.z > SURE_Z and match.r > 0.15 for match in matches_with(run, fingerprints))


def _is_even(ratios: Floats, own: Floats) -> bool:
    """Return whether the error is spread over the positions as evenly as rounding is."""

    def unevenness(values: Floats) -> float:
        return drift_of(values) / max(float(np.nanmedian(values)), 1e-12)

    return unevenness(ratios) <= 1.3 * max(map(unevenness, own))


def by_direction(run: RecordedRun) -> list[Cause]:
    """Name the known fault that the flips follow, if it accounts for most of what is beyond the noise."""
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
