"""The families of faults. Each module's `faults(model)` yields those that this model has the parts for."""

from parity.explain.simulation.families import (
    activations,
    chunked_prefill,
    constants,
    heads,
    precision,
    qk_norm,
    rope_scaling,
    routing,
    sinks,
    soft_caps,
    weights,
    windows,
)

SPECIFIC = (routing.faults, rope_scaling.faults, qk_norm.faults, sinks.faults, soft_caps.faults, windows.faults)
"""Faults in a part that only some models have. They come first, since some act like a plain wrong constant."""
GENERAL = (constants.faults, heads.faults, activations.faults, precision.faults, weights.faults)
FROM_LENGTH = (windows.faults_from, chunked_prefill.faults_from)
"""These also take the length after which the error begins."""
