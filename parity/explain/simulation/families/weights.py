"""Tensors that are missing, doubled, transposed or wrongly converted, in every layer or in one."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.patching import Edit, on_output, on_weights

_Alteration = Callable[[Tensor], Tensor]
_OF_NORMS: dict[str, _Alteration] = {
    "one too large": lambda weight: weight + 1,
    "one too small": lambda weight: weight - 1,
    "all ones": torch.ones_like,
    "all zeros": torch.zeros_like,
}


def faults(model: Any) -> Iterator[SimulatedFault]:
    """Yield the few faults that loaders and converters often have."""
    decoder, embeddings, head = model.get_decoder(), model.get_input_embeddings(), model.get_output_embeddings()
    if head.weight.shape == embeddings.weight.shape and not model.config.get_text_config().tie_word_embeddings:
        words = "the output head is tied to the embeddings, although the model has its own"
        yield from fixed_fault("weights", words, [(head, "weight", embeddings.weight)])
    scale = float(getattr(embeddings, "embed_scale", None) or getattr(decoder, "embedding_multiplier", None) or 1)
    yield from sized_faults(
        "weights",
        "each token's embedding",
        lambda factor: [on_output(embeddings, lambda states: states * factor)],
        (1 / scale, scale, 2),
    )
    biased = [module for module in architecture.linear_modules(model) if module.bias is not None]
    attention = {module for block in architecture.blocks(model, "attention") for module in block.module.modules()}
    last = {block.projection for block in architecture.blocks(model)}
    parts = {
        frozenset(set(biased) & attention - last): "the biases of Q, K and V",
        frozenset(set(biased) & attention): "the biases of attention",
        frozenset(biased): "the biases of the linear layers",
    }
    for modules, words in parts.items():
        edits = [on_weights(module, ["bias"], torch.zeros_like) for module in modules]
        yield from fixed_fault("weights", f"{words} are missing", edits)
    norms = [norm for norm, _ in architecture.epsilons(model) if getattr(norm, "weight", None) is not None]
    for words in ("one too large", "one too small"):
        edits = [on_weights(norm, ["weight"], _OF_NORMS[words]) for norm in norms]
        yield from fixed_fault("weights", f"the norms' weights are {words}", edits)
    yield from fixed_fault("weights", "the MLP's gate and up projections are swapped", _swapped_gates(model))


def in_every_layer(model: Any) -> Iterator[SimulatedFault]:
    """Yield the faults of each tensor that layers have in common, and of the vectors outside the layers."""
    by_name, layers = defaultdict(list), architecture.layers(model)
    for layer in layers:
        for name, _ in layer.named_parameters():
            by_name[name].append(layer)
    for name, owners in by_name.items():
        for words, alter in _alterations(owners[0], name).items():
            edits = [on_weights(layer, [name], alter) for layer in owners]
            yield from fixed_fault("weights", f"{name} is {words} in every layer", edits, where=name)
    inside = {module for layer in layers for module in layer.modules()}
    for path, module in model.get_decoder().named_modules():
        for name, weight in module.named_parameters(recurse=False) if module not in inside else ():
            for words, alter in _alterations(module, name).items() if weight.ndim == 1 else ():
                edits = [on_weights(module, [name], alter)]
                yield from fixed_fault("weights", f"{path}.{name} is {words}", edits, where=f"{path}.{name}")


def in_layer(model: Any, number: int) -> Iterator[SimulatedFault]:
    """Yield the faults of each tensor of one layer."""
    layer = architecture.layers(model)[number]
    for name, _ in layer.named_parameters():
        for words, alter in _alterations(layer, name).items():
            where, edits = f"layers.{number}.{name}", [on_weights(layer, [name], alter)]
            yield from fixed_fault("weights", f"{where} is {words}", edits, where=where, first_layer=number)


def _alterations(module: Any, name: str) -> dict[str, _Alteration]:
    weight, owner = module.get_parameter(name), module.get_submodule(name.rpartition(".")[0])
    found: dict[str, _Alteration] = {"doubled": lambda weight: 2 * weight, "all zeros": torch.zeros_like}
    if "Norm" in type(owner).__name__ and name.endswith("weight"):
        return found | _OF_NORMS
    if weight.ndim > 1 and weight.shape[-1] == weight.shape[-2]:
        found["transposed"] = lambda weight: weight.mT.contiguous() if weight.shape[-1] == weight.shape[-2] else weight
    return found


def _swapped_gates(model: Any) -> Iterator[Edit]:
    for mlp in architecture.having(model, "up_proj"):
        if isinstance(getattr(mlp, "gate_proj", None), torch.nn.Module):
            yield mlp.gate_proj, "forward", mlp.up_proj.forward
            yield mlp.up_proj, "forward", mlp.gate_proj.forward
