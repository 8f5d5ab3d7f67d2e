"""Capturing a quantized target's golden: what the reference gives with the same weights, and its noise."""

import dataclasses
from collections.abc import Callable
from functools import partial

import numpy as np
from msgspec.structs import replace

from parity.errors import BadInput
from parity.judge.noise import drift_of
from parity.reference.capture import Calibration, calibrate, decode_oracle
from parity.reference.dequantized.activation_rounding import rounding_edits
from parity.reference.dequantized.model import DequantizedReference, WrongFiles
from parity.reference.dequantized.quality import distributions, quality_of
from parity.reference.model import Reference
from parity.reference.noise import errors_along
from parity.reference.patching import Edit, applied
from parity.reference.quantization.formats.settings import cache_type
from parity.reference.quantization.rounding import cache_rounding, to_float8
from parity.store.host.console import note, progress
from parity.store.records.oracle import QUANTIZED, Oracle
from parity.store.records.quantization import Quantization, TensorLoss
from parity.store.records.row import Target
from parity.store.workspace.job import JobSpec
from parity.store.workspace.suites import read_suite

_RUNS, _WHOLE_RUNS, _SHORT_TOKENS = 4, 2, 512
"""Long prompts take most of the time, so only the first runs have those with more than _SHORT_TOKENS."""


def capture_quantized(job: JobSpec, reference: Reference, oracle: Oracle, files: dict[str, str]) -> Oracle:
    """Return the golden of a job's target. `reference` has its weights and is not yet started."""
    target, losses = job.target, list[TensorLoss]()
    if isinstance(reference, DequantizedReference):
        note(f"{job} has no golden yet: comparing {target.quantized} with the pin")
        problems, losses = reference.compare_with_pin()
        if problems:
            raise WrongFiles(problems, files)
    methods, edits = engine_rounding(reference, target)

    # One model is loaded at a time.
    with Reference(job.workspace, job.row.model, job.options.weights, reference.job.target.backend) as original:
        expected = distributions(original.model, oracle)
    with reference:
        with applied(edits(reference.model) if edits else []):
            quality = quality_of(expected, distributions(reference.model, oracle), ", ".join(methods), losses)
        del expected
        suite = read_suite(job.goldens_from or job.workspace, job.row)
        own = decode_oracle(reference, job.row, suite, oracle.golden.prompts)
        if edits:
            own = _with_noise(reference, calibrate(reference, own, Calibration(["float32"])), target.dtype, edits)
        else:
            dtypes = ["float32"] if target.dtype == "float32" else ["float32", "bfloat16", "float16"]
            own = calibrate(reference, own, Calibration(dtypes))
    made_for = Quantization(files, target.dtype, quality, target.kv_cache, target.quantize_on_load)
    return dataclasses.replace(own, golden=replace(own.golden, kind="quantized", quantization=made_for))


def engine_rounding(reference: Reference, target: Target) -> tuple[list[str], Callable[..., list[Edit]] | None]:
    """Return how a target is quantized, and what makes a model round as its engine does, if that goes beyond a dtype.

    A reference with quantized weights must have read them.
    """
    methods, inputs, cache, weights = [], {}, target.kv_cache, None
    if isinstance(reference, DequantizedReference):
        methods.append(reference.quantized.method)
        inputs = {name: each.round_inputs for name, each in reference.storage.items() if each.round_inputs}
        cache = cache or cache_type(reference.quantized.path)
    elif target.quantize_on_load:
        # The scales depend on which weights an engine joins and how it shards them, so this rounding counts as noise.
        methods.append("FP8 on load")
        weights = to_float8
    methods += [f"{cache} KV cache"] if cache else []
    edits = partial(rounding_edits, inputs=inputs, cache=cache and cache_rounding(cache), weights=weights)
    return methods, edits if inputs or cache or weights else None


def _with_noise(reference: Reference, oracle: Oracle, dtype: str, edits: Callable[..., list[Edit]]) -> Oracle:
    """Add the errors of several runs in which the reference rounds as the engine may."""
    note(label := "measuring the noise of quantized activations")
    prompts, runs = oracle.golden.prompts, []
    # Float16 loses next to nothing beside 8 bits, and would overflow in models that llama.cpp runs well.
    with reference.numerics(), reference.computing_in("bfloat16" if dtype == "bfloat16" else "float32") as model:
        for seed in progress(range(_RUNS), f"{label}: run"):
            asked = [
                at for at, each in enumerate(prompts) if seed < _WHOLE_RUNS or len(each.prompt_ids) <= _SHORT_TOKENS
            ]
            with applied(edits(model, seed=seed)):
                errors = errors_along(model, oracle, asked)
            if not all(np.isfinite(errors[oracle.spans[at]]).all() for at in asked):
                raise BadInput(
                    "the reference overflows when it rounds as this target does, so it has no noise to go by."
                )
            runs += [errors] if asked else []
    golden = replace(oracle.golden, noise=oracle.golden.noise | {QUANTIZED: float(f"{max(map(drift_of, runs)):.3g}")})
    return dataclasses.replace(oracle, golden=golden, noise=oracle.noise | {QUANTIZED: np.stack(runs)})
