"""The known faults that can be injected into a loaded model. Each function returns a ModelChange."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from parity.judge.known_faults import ATTENTION_SCALE, LOGIT_SCALE, NORM_EPSILON, ROPE_THETA, KnownFault
from parity.reference import architecture
from parity.reference.architecture import Block
from parity.reference.patching import Edit, ModelChange, on_input, on_output, on_weights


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


def logit_scale(model: Any, factor: float) -> ModelChange:
    forward = model.forward

    @wraps(forward)  # the name of the cache is read from its signature
    def scaled(*arguments: Any, **named: Any) -> Any:
        output = forward(*arguments, **named)
        output.logits = output.logits * factor
        return output

    return ModelChange([(model, "forward", scaled)])


PLANT: dict[KnownFault, Callable[[Any, float], ModelChange]] = {
    ROPE_THETA: rope_theta,
    NORM_EPSILON: norm_epsilon,
    ATTENTION_SCALE: attention_scale,
    LOGIT_SCALE: logit_scale,
}
"""How to multiply each of these values by a factor."""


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


def rounded_weights(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round each linear weight as it is used, so that no copy is held. `rounding` takes [outputs, inputs]."""

    def transposed(weight: Tensor) -> Tensor:
        return rounding(weight.T).T

    return ModelChange(
        [
            on_weights(product, ["weight"], transposed if architecture.is_transposed(product) else rounding)
            for product in architecture.linear_modules(model)
        ]
    )


def rounded_everywhere(model: Any, rounding: Callable[[Tensor], Tensor]) -> list[Edit]:
    """Return the edits that round the layers' linear weights and those of their experts."""
    return rounded_weights(model, rounding).edits + rounded_experts(model, rounding)


def rounded_experts(model: Any, rounding: Callable[[Tensor], Tensor]) -> list[Edit]:
    def each_expert(is_transposed: bool, weights: Tensor) -> Tensor:
        return torch.stack([rounding(each.T).T if is_transposed else rounding(each) for each in weights])

    edits = []
    for module in (each for block in architecture.blocks(model, "experts") for each in block.module.modules()):
        if names := [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]:
            edits.append(on_weights(module, names, partial(each_expert, getattr(module, "is_transposed", True))))
    return edits


def rounded_tables(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round the weights of the embeddings and of the output head."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    rounded = [torch.nn.Parameter(rounding(module.weight), requires_grad=False) for module in modules]
    return ModelChange([(module, "weight", weight) for module, weight in zip(modules, rounded, strict=True)])
