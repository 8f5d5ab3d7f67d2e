"""Tensors that are missing, doubled, transposed, wrongly converted or rounded, and the wrong activation."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.families.constants import with_positions
from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.faults import activation, rounded_everywhere, rounded_experts, rounded_tables, rounded_weights
from parity.reference.patching import Edit, ModelChange, on_attention, on_output, on_weights
from parity.reference.quantization.rounding import to_dtype, to_eleven_bits, to_float8, to_integers

_Alteration = Callable[[Tensor], Tensor]
_OF_NORMS: dict[str, _Alteration] = {
    "one too large": lambda weight: weight + 1,
    "one too small": lambda weight: weight - 1,
    "all ones": torch.ones_like,
    "all zeros": torch.zeros_like,
}
_ACTIVATIONS = {"silu": "SiLU", "gelu": "exact GELU", "gelu_new": "GELU by tanh", "relu": "ReLU"}


def weight_faults(model: Any) -> Iterator[SimulatedFault]:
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


_ROUNDINGS: dict[str, _Alteration] = {
    "8-bit integers": partial(to_integers, 8),
    "bfloat16, then to 8-bit integers": lambda weight: to_integers(8, weight.bfloat16().float()),
    "4-bit integers": partial(to_integers, 4),
    "8-bit integers, a scale for each row": partial(to_integers, 8, block=None),
    "float8": to_float8,
    "float8 E4M3 with no scale": partial(to_dtype, torch.float8_e4m3fn),
    "float8 E5M2 with no scale": partial(to_dtype, torch.float8_e5m2),
    "bfloat16": partial(to_dtype, torch.bfloat16),
}


def precision_faults(model: Any) -> Iterator[SimulatedFault]:
    """Weights, the KV cache or RoPE's inputs have fewer bits than the target claims."""
    yield from _rounded_rope(model)
    yield from _rounded_weights(model)
    for name, dtype in (("E4M3", torch.float8_e4m3fn), ("E5M2", torch.float8_e5m2)):
        edits = [_cached_in(dtype)] if architecture.blocks(model, "attention") else []
        yield from fixed_fault("precision", f"the KV cache is rounded to float8 {name}", edits, is_rounding=True)


def _rounded_rope(model: Any) -> Iterator[SimulatedFault]:
    # 11 bits hold every position up to 2048, so the first 2049 tokens are right. bfloat16 has 8.
    for name, rounding, exact in (("TF32 or float16", to_eleven_bits, 2049), ("bfloat16", _to_bfloat16, 257)):
        positions = with_positions(model, rounding)
        tables = [
            (module, table, rounding(getattr(module, table))) for module, table in architecture.frequencies(model)
        ]
        yield from fixed_fault("precision", f"RoPE's positions are rounded to {name}", positions, **beyond(exact))
        yield from fixed_fault("precision", f"RoPE's frequencies are rounded to {name}", tables, beyond=0)
        words = f"RoPE's frequencies are rounded to {name}, and so are its positions beyond {exact} tokens"
        yield from fixed_fault("precision", words, tables + positions, beyond=exact)


def _to_bfloat16(values: Tensor) -> Tensor:
    return values.bfloat16().float()


def _rounded_weights(model: Any) -> Iterator[SimulatedFault]:
    first = [product.weight for product in architecture.linear_modules(model)[:1]]
    is_bfloat16 = all(torch.equal(weight, weight.bfloat16().float()) for weight in first)
    for words, rounding in _ROUNDINGS.items():
        if is_bfloat16 and words.startswith("bfloat16"):
            continue
        dense, experts = rounded_weights(model, rounding).edits, rounded_experts(model, rounding)
        parts = {"the weights": dense + experts}
        parts |= {"the experts' weights": experts, "the weights outside the experts": dense} if experts else {}
        for part, edits in parts.items():
            usual_in = words if words == "bfloat16" else None
            yield from fixed_fault(
                "precision", f"{part} are rounded to {words}", edits, is_rounding=True, usual_in=usual_in
            )
    int8 = partial(to_integers, 8)
    yield SimulatedFault(
        "precision",
        lambda _: "the weights and embeddings are rounded to 8-bit integers",
        lambda _: ModelChange(rounded_everywhere(model, int8) + rounded_tables(model, int8).edits),
        is_rounding=True,
    )


def _cached_in(dtype: torch.dtype) -> Edit:
    def rounded(attend: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Any:
        return attend(module, query, to_dtype(dtype, key), to_dtype(dtype, value), *rest, **named)

    return on_attention(rounded)


def activation_faults(model: Any) -> Iterator[SimulatedFault]:
    for name, words in _ACTIVATIONS.items():
        yield from fixed_fault("activation", f"the activation is {words}", activation(model, name).edits)
