"""Detecting an engine that computes in a narrower dtype than its target names."""

from collections.abc import Iterator

import numpy as np

from parity.explain.causes import Cause
from parity.explain.evidence.fingerprint_match import matches_with
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.judge.fingerprints import SURE_Z
from parity.judge.noise import drift_of, noise_of
from parity.store.records.oracle import QUANTIZED, Fingerprints, Floats

COARSER = {"float32": ("float16", "bfloat16"), "float16": ("bfloat16",)}
_GRIDS = {"bfloat16": 2.0**-6, "float16": 2.0**-9}
"""Every value of 2 or more in that dtype is a multiple of this."""


def lower_precision(run: RecordedRun, *, on_size_alone: bool) -> Iterator[Cause]:
    """Yield a cause if the error is a narrower dtype's noise. `on_size_alone` also accepts weak evidence."""
    claimed = run.target.dtype
    if QUANTIZED in run.oracle.noise:
        return  # its own rounding is coarser than any dtype's
    for dtype in COARSER.get(claimed, ()):
        if not run.has_logprobs or not (noise := noise_of(run.oracle, dtype)):
            continue
        ratios = run.errors.spread / noise.spread[run.errors.lines]
        if (ratio := drift_of(ratios)) > ratio_limit(noise, len(ratios)):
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
