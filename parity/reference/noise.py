"""Measuring how far rounding alone moves the reference in each dtype, so that judging needs no model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from parity.host.console import note
from parity.judge.noise import drift_of
from parity.judge.ties import without_flips
from parity.reference.model import Reference
from parity.reference.prefixes import SharedPrefix, worth_caching
from parity.reference.replay import Replay, sequence_of
from parity.schema.oracle import Floats, Oracle

EAGER_TOKENS = 512
"""Eager attention needs time and memory by the square of the length, so it skips longer prompts."""
_LARGE_DRIFT = {"float32": 0.005, "bfloat16": 0.3, "float16": 0.3}


def measure_noise(reference: Reference, oracle: Oracle, dtype: str) -> tuple[Floats, float] | None:
    """Return the reference's errors in a dtype as [run, position, candidate], and their drift. None if it overflows."""
    if not (runs := [run for run in _runs(reference, oracle, dtype) if np.isfinite(run).any()]):
        note(f"warning: the reference overflows in {dtype}, so a {dtype} target needs limits of its own.")
        return None
    return np.stack(runs), float(f"{max(map(drift_of, runs)):.3g}")


def warn_of_large_noise(oracle: Oracle) -> None:
    for dtype in oracle.noise:
        if (drift := max(map(drift_of, without_flips(oracle, dtype)))) > _LARGE_DRIFT[dtype]:
            note(f"warning: this model drifts {drift:.2g} nats in {dtype} with no fault, which can hide a real one.")


def errors_along(model: Any, oracle: Oracle, indices: Sequence[int], *, in_parts: bool = False) -> Floats:
    """Return the model's error against the oracle as [position, candidate], with NaN outside these prompts.

    With `in_parts`, prompts that begin alike share that prefill, and very long ones go through a cache too.
    """
    errors = np.full(oracle.top_logprobs.shape, np.nan)
    sequences = [sequence_of(oracle, index) for index in indices]
    cached = worth_caching(sequences) if in_parts else []
    shared = SharedPrefix(model, [each.ids for each in cached])
    if whole := [each for each in sequences if each not in cached]:
        replay = Replay(model, oracle.top_ids, whole)
        errors[replay.lines] = replay.logprobs()
    for each in cached:
        errors[each.lines] = shared.logprobs(each, oracle.top_ids)
    errors -= oracle.top_logprobs
    return np.where(np.isfinite(errors).all(axis=1, keepdims=True), errors, np.nan)


def _runs(reference: Reference, oracle: Oracle, dtype: str) -> list[Floats]:
    """Return the errors with the default attention and with eager attention, which is often noisier."""
    lengths = [len(prompt.prompt_ids) + len(prompt.output) for prompt in oracle.golden.prompts]
    short = [index for index, length in enumerate(lengths) if length <= EAGER_TOKENS]
    in_parts = len(short) < len(lengths) and reference.prefills_in_parts
    with reference.computing_in(dtype, attention="eager") as model:
        eager = errors_along(model, oracle, short)
    if dtype == "float32":
        # The oracle itself came from the usual attention, so one run that differs from it is enough.
        usual = errors_along(reference.model, oracle, sorted(set(range(len(lengths))) - set(short)), in_parts=in_parts)
        return [np.where(np.isnan(eager), usual, eager)]
    with reference.computing_in(dtype) as model:
        usual = errors_along(model, oracle, range(len(lengths)), in_parts=in_parts)
    # A run that overflows would itself fail, so it must not widen the limits.
    if not all(np.isfinite(eager[oracle.spans[index]]).all() for index in short):
        note(f"warning: eager attention overflows in {dtype} with this model.")
        return [usual]
    return [usual, eager]
