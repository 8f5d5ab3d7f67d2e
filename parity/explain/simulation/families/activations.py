"""Another activation function than the model's."""

from collections.abc import Iterator
from typing import Any

from parity.explain.simulation.fault import SimulatedFault, fixed_fault
from parity.reference.faults import activation

_ACTIVATIONS = {"silu": "SiLU", "gelu": "exact GELU", "gelu_new": "GELU by tanh", "relu": "ReLU"}


def faults(model: Any) -> Iterator[SimulatedFault]:
    for name, words in _ACTIVATIONS.items():
        yield from fixed_fault("activation", f"the activation is {words}", activation(model, name).edits)
