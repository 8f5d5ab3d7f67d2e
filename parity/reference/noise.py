"""Measuring how far rounding alone moves the reference in each dtype, so that judging needs no model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from parity.errors import CannotRun
from parity.judge.noise import drift_of
from parity.judge.ties import without_flips
from parity.reference import architecture
from parity.reference.faults import rounded_weights
from parity.reference.model import Reference
from parity.reference.patching import applied, on_output
from parity.reference.prefixes import SharedPrefix, sequences_to_cache
from parity.reference.quantization.rounding import to_eleven_bits
from parity.reference.replay import Replay, sequence_of
from parity.store.host.console import note, step
from parity.store.records.oracle import Floats, Oracle

EAGER_TOKENS = 512
"""Eager attention needs time and memory by the square of the length, so it skips longer prompts."""
_LARGE_DRIFT = {"float32": 0.005, "bfloat16": 0.3, "float16": 0.3}


def measure_noise(reference: Reference, oracle: Oracle, dtype: str) -> tuple[Floats, float]:
    """Return the reference's errors in a dtype as [run, position, candidate], and their drift."""
    runs = _runs(reference, oracle, dtype)
    if not all(np.isfinite(run).any() for run in runs):
        raise CannotRun(f"the reference overflows in {dtype}")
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
    cached = sequences_to_cache(sequences) if in_parts else []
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
    long = [index for index, length in enumerate(lengths) if length > EAGER_TOKENS]
    in_parts = bool(long) and reference.prefills_in_parts

    def overflows(errors: Floats, indices: list[int]) -> bool:
        return any(np.isnan(errors[oracle.spans[index]]).any() for index in indices)

    def run(attention: str | None, indices: list[int]) -> Floats:
        along = partial(errors_along, reference.model, oracle, indices, in_parts=in_parts and not attention)
        with step(f"measuring the reference's noise in {dtype}, with {attention or 'its usual'} attention"):
            with reference.computing_in(dtype, attention):
                errors = along()
            if dtype != "float16" or not overflows(errors, indices):
                return errors
            note("the reference overflows in float16, so it is run with the precision of float16 and a wider range")
            with reference.computing_in("float32", attention), _float16_without_overflow(reference.model):
                return along()

    eager = run("eager", short)
    if dtype == "float32":
        # The oracle itself came from the usual attention, so one run that differs from it is enough.
        return [np.where(np.isnan(eager), run(None, long), eager)]
    usual = run(None, short + long)
    # A run that overflows would itself fail, so it must not widen the limits.
    if overflows(eager, short):
        note(f"warning: eager attention overflows in {dtype} with this model.")
        return [usual]
    return [usual, eager] if short else [usual]


@contextmanager
def _float16_without_overflow(model: Any) -> Iterator[None]:
    """Round the weights and each module's output. An engine gets by in float16 by keeping its largest sums wider."""

    def rounded(output: Any) -> Any:
        return to_eleven_bits(output) if isinstance(output, Tensor) and output.is_floating_point() else output

    with applied(rounded_weights(model, to_eleven_bits).edits):
        modules = [module for module in model.modules() if list(module.parameters(recurse=False))]
        modules += [*architecture.activations(model), *architecture.layers(model)]
        with applied([on_output(module, rounded) for module in dict.fromkeys(modules)]):
            yield
