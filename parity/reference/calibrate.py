"""Measuring the reference's own noise and taking its fingerprints, so that judging needs no model."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from parity.errors import brief
from parity.host.console import note
from parity.judge.noise import drift_of
from parity.reference.model import Reference
from parity.schema.oracle import Floats, Oracle
from parity.schema.row import REFERENCE_DTYPES

_EAGER_TOKENS = 512
"""Eager attention needs time and memory by the square of the length, so it skips longer prompts."""
_LARGE = {"float32": 0.005, "bfloat16": 0.3, "float16": 0.3}


def calibrate(reference: Reference, oracle: Oracle) -> Oracle:
    from parity.reference.fingerprints import take_fingerprints

    noise, drifts, prints = {}, {}, None
    try:
        for dtype in REFERENCE_DTYPES:
            note(f"measuring the reference's noise in {dtype}")
            if runs := [run for run in _runs(reference, oracle, dtype) if np.isfinite(run).any()]:
                noise[dtype] = np.stack(runs)
                drifts[dtype] = float(f"{max(map(drift_of, runs)):.3g}")
            _warn(dtype, drifts.get(dtype))
        note("taking fingerprints")
        prints = take_fingerprints(reference.model, oracle)
    except Exception as error:  # an unusual architecture fails in its own way, and still has a good oracle
        note(f"warning: calibration stopped early ({brief(error)}). A dtype without noise needs limits of its own.")
    return replace(oracle, golden=structs.replace(oracle.golden, noise=drifts), noise=noise, fingerprints=prints)


def _runs(reference: Reference, oracle: Oracle, dtype: str) -> list[Floats]:
    """Return the errors with the default attention and with eager attention, which is often noisier."""
    from parity.reference.fingerprints import errors_along

    lengths = [len(prompt.prompt_ids) + len(prompt.output) for prompt in oracle.golden.prompts]
    short = [index for index, length in enumerate(lengths) if length <= _EAGER_TOKENS]
    with reference.variant(dtype=dtype, attention="eager") as engine:
        eager = errors_along(engine.model, oracle, short)
    if dtype == "float32":
        # The oracle itself came from the usual attention, so one run that differs from it is enough.
        usual = errors_along(reference.model, oracle, sorted(set(range(len(lengths))) - set(short)))
        return [np.where(np.isnan(eager), usual, eager)]
    with reference.variant(dtype=dtype) as engine:
        usual = errors_along(engine.model, oracle, range(len(lengths)))
    # A run that overflows would itself fail, so it must not widen the limits.
    if not all(np.isfinite(eager[oracle.spans[index]]).all() for index in short):
        note(f"warning: eager attention overflows in {dtype} with this model.")
        return [usual]
    return [usual, eager]


def _warn(dtype: str, drift: float | None) -> None:
    if drift is None:
        note(f"warning: the reference overflows in {dtype}, so a {dtype} target needs limits of its own.")
    elif drift > _LARGE[dtype]:
        note(f"warning: this model drifts {drift:.2g} nats in {dtype} with no fault, which can hide a real one.")
