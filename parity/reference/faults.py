"""Changing a loaded model in one known way, for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.reference import anatomy
from parity.reference.anatomy import Block

Edit = tuple[Any, str, Any]
"""A module, one of its attributes, and the value to give it."""


@dataclass(frozen=True, slots=True)
class ModelChange:
    """The edits that make one fault. It is empty, and false, if the model lacks that part."""

    edits: list[Edit] = field(default_factory=list)
    first_layer: int = 0
    """The layers before this one compute what they did without it."""

    def __bool__(self) -> bool:
        return bool(self.edits)


@contextmanager
def applied(edits: Iterable[Edit]) -> Iterator[None]:
    """Make the edits for the length of a `with` block."""
    with ExitStack() as undo:
        for module, name, value in edits:
            if name == "forward" and name not in vars(module):
                undo.callback(delattr, module, name)
            else:
                undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def on_output(module: Any, alter: Callable[[Tensor], Tensor]) -> Edit:
    """Return an edit that passes a module's output through `alter`."""
    forward = module.forward

    def altered(*arguments: Any, **named: Any) -> Any:
        output = forward(*arguments, **named)
        return anatomy.with_tensor(output, alter(anatomy.first_tensor(output)))

    return module, "forward", altered


def on_input(module: Any, alter: Callable[[Tensor], Tensor]) -> Edit:
    """Return an edit that passes a module's input through `alter`."""
    forward = module.forward
    return module, "forward", lambda states: forward(alter(states))


def rope_theta(model: Any, factor: float) -> ModelChange:
    """Multiply RoPE's theta by `factor`. Frequency i of n is theta to the power of -i/n."""
    edits = []
    for module, name in anatomy.frequencies(model):
        table = getattr(module, name)
        exponents = torch.arange(len(table), device=table.device) / len(table)
        edits.append((module, name, table * factor**-exponents))
    return ModelChange(edits)


def norm_epsilon(model: Any, factor: float) -> ModelChange:
    return ModelChange([(norm, name, getattr(norm, name) * factor) for norm, name in anatomy.epsilons(model)])


def attention_scale(model: Any, factor: float) -> ModelChange:
    return ModelChange([(each, name, getattr(each, name) * factor) for each, name in anatomy.attention_scales(model)])


def block_scale(block: Block, factor: float) -> ModelChange:
    return ModelChange([on_output(block.module, lambda states: states * factor)], block.layer)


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

    return ModelChange([(module, "forward", ACT2FN[name].forward) for module in anatomy.activations(model)])


def tiled_heads(model: Any) -> ModelChange:
    """Make query head h read key-value head h modulo their number, in place of that of its own group."""
    heads, groups = anatomy.head_counts(model)
    if groups in (1, heads):
        return ModelChange()
    # Moving each query head into the group that it would read, and back afterwards, has the same effect.
    order = torch.argsort(torch.arange(heads) % groups, stable=True)

    def moved(places: Tensor, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:-1], heads, -1)[..., places, :].flatten(-2)

    edits = []
    for block in anatomy.blocks(model):
        if hasattr(block.module, "q_proj") and block.projection is not None:
            edits.append(on_output(block.module.q_proj, partial(moved, order)))
            edits.append(on_input(block.projection, partial(moved, order.argsort())))
    return ModelChange(edits)


def rope_layout(model: Any) -> ModelChange:
    """Make RoPE pair each dimension with its neighbour, in place of pairing the two halves of a head."""
    heads, groups = anatomy.head_counts(model)

    def paired(count: int, states: Tensor) -> Tensor:
        return states.reshape(*states.shape[:-1], count, -1, 2).transpose(-1, -2).flatten(-3)

    edits = []
    for block in anatomy.blocks(model) if anatomy.frequencies(model) else ():
        if hasattr(block.module, "q_proj") and not hasattr(block.module, "q_norm"):
            edits.append(on_output(block.module.q_proj, partial(paired, heads)))
            edits.append(on_output(block.module.k_proj, partial(paired, groups)))
    return ModelChange(edits)


def rounded_weights(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round each linear weight as it is used, so that no copy is held. `rounding` takes [outputs, inputs]."""

    def multiply(product: Any, states: Tensor) -> Tensor:
        weight = product.weight.T if anatomy.is_transposed(product) else product.weight
        return torch.nn.functional.linear(states, rounding(weight), product.bias)

    return ModelChange([(product, "forward", partial(multiply, product)) for product in anatomy.products(model)])


def rounded_tables(model: Any, rounding: Callable[[Tensor], Tensor]) -> ModelChange:
    """Round the weights of the embeddings and of the output head."""
    modules = (model.get_input_embeddings(), model.get_output_embeddings())
    rounded = {each: torch.nn.Parameter(rounding(each), requires_grad=False) for each in {m.weight for m in modules}}
    return ModelChange([(module, "weight", rounded[module.weight]) for module in modules])


def to_integers(bits: int, weight: Tensor, block: int | None = 32) -> Tensor:
    """Round a weight to symmetric integers and back, with a scale for each block of inputs or for each row."""
    groups = weight.reshape(-1, block if block and weight.shape[1] % block == 0 else weight.shape[1])
    scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.round(groups / scales).mul_(scales).reshape(weight.shape)


def to_float8(weight: Tensor) -> Tensor:
    """Round a weight to float8 E4M3 and back, with one scale for the whole weight."""
    scale = weight.abs().max().clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale
