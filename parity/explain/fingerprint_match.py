"""Matching a run's error against the oracle's stored fingerprints. This needs no model."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from parity.explain.causes import Cause, Name
from parity.explain.recorded_run import RecordedRun, explained, is_enough
from parity.judge.confidence import confidence_matches, has_few
from parity.judge.fingerprints import INT8, SURE, Match, describe, matches
from parity.judge.limits import ratio_limit
from parity.judge.noise import SIXTEEN_BIT, drift_of, noise_of
from parity.schema.oracle import Fingerprints, Floats

_NAMES: dict[str, Name] = {
    "rope-theta": "rope-theta",
    "norm-epsilon": "norm-epsilon",
    "attention-scale": "attention-scale",
    "logit-scale": "logit-scale",
    INT8: "precision",
}
_PENALTIES = ("repetition", "presence", "frequency")
_GRIDS = {"bfloat16": 2.0**-6, "float16": 2.0**-9}
"""Every value of 2 or more in that dtype is a multiple of this."""
_NEARLY_SURE = SURE - 1
_LEAST_R = 0.985
_PART_OF_INT8 = 0.2
_LEAST_R_OF_BEST = 0.7


@dataclasses.dataclass(frozen=True, slots=True)
class FingerprintMatch:
    match: Match
    share: float
    """Of the error beyond the noise."""
    complete: bool
    """Nothing worth a search is left once it is taken away."""

    @property
    def is_enough(self) -> bool:
        match = self.match
        if match.name == INT8 and match.z > SURE and match.r > _PART_OF_INT8:
            return True  # nothing else resembles how each weight happens to round
        # Any gross fault pushes the oracle's favourites down, as a smaller logit scale does.
        return self.complete if match.name == "logit-scale" and match.change < 0 else is_enough(self.share)

    @property
    def cause(self) -> Cause:
        match = self.match
        evidence = (
            f"the error matches that fingerprint (r = {match.r:.2f}, z = {match.z:.1f}), "
            f"which accounts for {self.share:.0%} of what is beyond the noise"
        )
        if match.name in _PENALTIES:
            return Cause("sampler", f"a {match.name} penalty is applied to the log-probabilities", evidence)
        name = _NAMES.get(match.name, "layer")
        return Cause(name, describe(match.name, match.change), evidence, match.name if name == "layer" else None)


def likenesses(scene: RecordedRun) -> list[FingerprintMatch]:
    """Return how well the error matches each fingerprint, best first."""
    if not scene.has_logprobs:
        return []
    found = _matches(scene, scene.oracle.fingerprints)
    lines = scene.oracle.fingerprints.positions if scene.oracle.fingerprints else scene.errors.lines
    found += [each for each in _matches(scene, _penalties(scene)) if each.name in _PENALTIES and each.change > 0]
    before = scene.ratio(np.isin(scene.errors.lines, lines))
    results = []
    for match in sorted(found, key=lambda match: -abs(match.r)):
        after = before * math.sqrt(max(1 - match.r**2, 0))
        share = explained(before, after) if abs(match.z) >= _NEARLY_SURE or abs(match.r) > _LEAST_R else 0
        complete = is_enough(share) and (after <= 1.05 or abs(match.r) > _LEAST_R)
        results.append(FingerprintMatch(match, share, complete))
    return results


def by_best_logprob(scene: RecordedRun) -> list[Cause]:
    """Name the fingerprint that the best log-probability follows, for an engine that lists only one."""
    if not scene.oracle.has_floats or scene.errors.listed.max(initial=0) != 1:
        return []
    found = confidence_matches(scene.oracle, scene.errors, scene.noise, has_few(scene.errors))
    sure = [match for match in found[:1] if abs(match.z) > SURE and abs(match.r) > _LEAST_R_OF_BEST]
    return [FingerprintMatch(match, match.r**2, complete=False).cause for match in sure]


def _matches(scene: RecordedRun, prints: Fingerprints | None) -> list[Match]:
    oracle = dataclasses.replace(scene.oracle, fingerprints=prints)
    return matches(oracle, scene.errors, scene.noise, np.ones(len(scene.errors.lines), bool))


def _penalties(scene: RecordedRun) -> Fingerprints:
    """Return fingerprints of sampling penalties, which lower the candidates that have already occurred."""
    oracle = scene.oracle
    lines = oracle.fingerprints.positions if oracle.fingerprints else np.arange(len(oracle.top_ids))
    slopes = np.zeros((len(_PENALTIES), *oracle.top_ids.shape))
    for prompt, span in zip(oracle.golden.prompts, oracle.spans, strict=True):
        ids = np.array(prompt.ids)
        for position, line in enumerate(range(span.start, span.stop)):
            counts = (oracle.top_ids[line, :, None] == ids[:position]).sum(axis=1)
            slopes[:, line] = np.isin(oracle.top_ids[line], prompt.prompt_ids) | (counts > 0), counts > 0, counts
    return Fingerprints(list(_PENALTIES), lines, -slopes[:, lines])


def lower_precision(scene: RecordedRun, *, on_size_alone: bool) -> Iterator[Cause]:
    """Yield a cause if the error is a narrower dtype's noise. `on_size_alone` also accepts weak evidence."""
    claimed = scene.target.dtype
    for dtype in {"float32": SIXTEEN_BIT[::-1], "float16": SIXTEEN_BIT[:1]}.get(claimed, ()):
        if not scene.has_logprobs or not (noise := noise_of(scene.oracle, dtype)):
            continue
        ratios = scene.errors.spread / noise.spread[scene.errors.lines]
        if (ratio := drift_of(ratios)) > ratio_limit(noise, len(ratios)):
            continue
        size = f"the error is {ratio:.2g} times the reference's own noise in {dtype}"
        summary = f"the engine computes in {dtype}, and the target says {claimed}"
        is_even = on_size_alone and _is_even(ratios, noise.held_out)
        # Large float16 logits lie on bfloat16's grid too, so the grid alone shows only that they are not float32.
        if (claimed == "float32" or is_even) and _on_grid(scene, _GRIDS[dtype]):
            yield Cause("precision", summary, f"{size}, and the engine's logits are {dtype} numbers")
        elif on_size_alone and _rounds_alike(scene, dtype):
            yield Cause("precision", summary, f"{size}, and it errs in the same directions")
        elif is_even and dtype == "float16":
            summary = "part of the path has about the precision of float16, as TF32 or a 16-bit KV cache has"
            yield Cause("precision", summary, f"{size}, spread as rounding is, and it matches no known fault")
        else:
            continue
        return


def _on_grid(scene: RecordedRun, step: float) -> bool:
    """Return whether most differences between the top logits are multiples of `step`."""
    rows = np.concatenate([output.top_logprobs[:, :3] for output in scene.outputs.values()]).astype(np.float64)
    steps = (rows[:, :1] - rows[:, 1:])[np.isfinite(rows).all(axis=1) & (rows[:, -1] < 0)] / step
    return steps.size >= 16 and bool((np.abs(steps - np.rint(steps)) < 0.02).mean() > 0.5)


def _rounds_alike(scene: RecordedRun, dtype: str) -> bool:
    """Return whether the error follows the reference's own rounding error in `dtype`."""
    runs = np.nan_to_num(scene.oracle.noise[dtype].astype(np.float64))
    prints = Fingerprints([dtype] * len(runs), np.arange(runs.shape[1]), runs)
    return any(match.name == dtype and match.z > SURE and match.r > 0.15 for match in _matches(scene, prints))


def _is_even(ratios: Floats, own: Floats) -> bool:
    """Return whether the error is spread over the positions as evenly as rounding is."""

    def unevenness(values: Floats) -> float:
        return drift_of(values) / max(float(np.nanmedian(values)), 1e-12)

    return unevenness(ratios) <= 1.3 * max(map(unevenness, own))
