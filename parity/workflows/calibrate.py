"""Measuring the reference's own noise, so that judging needs no model."""

from dataclasses import replace

from msgspec import structs

from parity.engines.follow import follow
from parity.engines.hf.reference import Reference
from parity.host.console import note
from parity.judge.drift import errors_of
from parity.schema.oracle import Oracle

_VARIANTS = {"float32": {"attention": "eager", "batch_size": 3}, "bfloat16": {}}


def calibrate(reference: Reference, oracle: Oracle) -> Oracle:
    prompts, noise = oracle.golden.prompts, {}
    for dtype, settings in _VARIANTS.items():
        note(f"measuring the reference's noise in {dtype}")
        with reference.variant(dtype=dtype, **settings) as engine:
            trace = follow(engine, prompts, range(len(prompts)), dtype)
        if not trace.problems and (drift := errors_of(oracle, trace.outputs).drift()):
            noise[dtype] = float(f"{drift:.3g}")
    return replace(oracle, golden=structs.replace(oracle.golden, noise=noise))
