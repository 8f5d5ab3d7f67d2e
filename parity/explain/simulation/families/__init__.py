"""The families of faults. Each is a function that yields those that a model has the parts for."""

from parity.explain.simulation.families.attention import head_faults, qk_norm_faults, sink_faults, soft_cap_faults
from parity.explain.simulation.families.constants import constant_faults, rope_scaling_faults
from parity.explain.simulation.families.masks import chunk_faults_from, window_faults, window_faults_from
from parity.explain.simulation.families.routing import routing_faults
from parity.explain.simulation.families.weights import activation_faults, precision_faults, weight_faults

SPECIFIC = (routing_faults, rope_scaling_faults, qk_norm_faults, sink_faults, soft_cap_faults, window_faults)
"""Faults in a part that only some models have. They come first, since some act like a plain wrong constant."""
GENERAL = (constant_faults, head_faults, activation_faults, precision_faults, weight_faults)
FROM_LENGTH = (window_faults_from, chunk_faults_from)
"""These also take the length after which the error begins."""
