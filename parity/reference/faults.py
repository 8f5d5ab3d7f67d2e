"""The known faults that can be injected into a loaded model. Each function returns a ModelChange."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.reference import architecture
from parity.reference.architecture import Block
from parity.reference.patching import ModelChange, on_input, on_output
from parity.reference.widening import WidenedTensor


def rope_theta(model: Any, factor: float) -> ModelChange:
    """Multiply RoPE's theta by `factor`. Frequency i of n is theta to the power of -i/n."""
    edits = []
    for module, name in architecture.frequencies(model):
        table = getattr(module, name)
        exponents = torch.arange(len(table), device=table.device) / len(table)
        edits.append((module, name, table * factor**-exponents))
    return ModelChange(edits)


def norm_epsilon(model: Any, factor: float) -> ModelChange:
    return ModelChange([(norm, name, getattr(norm, name) * factor) for norm, name in architecture.epsilons(model)])


def attention_scale(model: Any, factor: float) -> ModelChange:
    return ModelChange(
        [(each, name, getattr(each, name) * factor) for each, name in architecture.attention_scales(model)]
    )


def block_scale(block: Block, factor: float) -> ModelChange:
    return ModelChange([on_output(block.last_module, lambda states: states * factor)], block.layer)


def inputs_scale(block: Block, inputs: slice, factor: float) -> ModelChange:
    """Scale some inputs of the block's last product: one head's, say, or the tail that a tiled kernel forgets."""
    return ModelChange([on_input(block.projection, partial(_partly_scaled, inputs, factor))], block.layer)


def outputs_scale(block: Block, outputs: slice, factor: float) -> ModelChange:
    return ModelChange([on_output(block.module, partial(_partly_scaled, outputs, factor))], block.layer)


def _partly_scaled(part: slice, factor: float, states: Tensor) -> Tensor:
    states = states.clone()
    states[..., part] *= factor
    return states


def activation(model: Any, name: str) -> ModelChange:
    from transformers.activations import ACT2FN

    return ModelChange([(module, "forward", ACT2FN[name].forward) for module in architecture.activations(model)])


def tiled_heads(model: Any) -> ModelChange:
    """Make query head h read key-value head h modulo their number, in place of that of its own group."""
    heads, groups = architecture.head_counts(model)
    if groups in (1, heads):
        return ModelChange()
    # Moving each query head into the group that it would read, and back afterwards, has the same effect.
    order = torch.argsort(torch.arange(heads) % groups, stable=True)

    def moved(places: Tensor, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:-1], heads, -1)[..., places, :].flatten(-2)

    edits = []
    for block in architecture.blocks(model):
        if hasattr(block.module, "q_proj") and block.projection is not None:
            edits.append(on_output(block.module.q_proj, partial(moved, order)))
            edits.append(on_input(block.projection, partial(moved, order.argsort())))
    return ModelChange(edits)


def rope_layout(model: Any) -> ModelChange:
    """Make RoPE pair each dimension with its neighbour, in place of pairing the two halves of a head."""
    heads, groups = architecture.head_counts(model)

    def paired(count: int, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:-1], count, -1, 2).transpose(-1, -2).flatten(-3)

    edits = []
    for block in architecture.blocks(model) if architecture.frequencies(model) else ():
        if hasattr(block.module, "q_proj") and not hasattr(block.module, "q_norm"):
            edits.append(on_output(block.module.q_proj, partial(paired, heads)))
            edits.append(on_output(block.module.k_proj, partial(paired, groups)))
    return ModelChange(edits)


def rounded_weights(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round each linear weight as it is used, so that no copy is held. `rounding` takes [outputs, inputs]."""

    def multiply(product: Any, states: Tensor) -> Tensor:
        weight = product.weight.T if architecture.is_transposed(product) else product.weight
        weight = weight.converted() if isinstance(weight, WidenedTensor) else weight
        return torch.nn.functional.linear(states, rounding(weight), product.bias)

    return ModelChange(
        [(product, "forward", partial(multiply, product)) for product in architecture.linear_modules(model)]
    )


def rounded_tables(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round the weights of the embeddings and of the output head."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    rounded = [torch.nn.Parameter(rounding(module.weight), requires_grad=False) for module in modules]
    return ModelChange([(module, "weight", weight) for module, weight in zip(modules, rounded, strict=True)])
