"""The faults that are simulated on the whole reference model."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from parity.explain.causes import Name
from parity.explain.simulation.simulator import SimulatedFault
from parity.judge.fingerprints import describe
from parity.reference import architecture, faults
from parity.reference.model import Reference
from parity.reference.patching import ModelChange
from parity.reference.quantize import to_float8, to_integers

_ACTIVATIONS = {"silu": "SiLU", "gelu": "exact GELU", "gelu_new": "GELU by tanh", "relu": "ReLU"}
_ROUNDINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "8-bit integers": partial(to_integers, 8),
    "bfloat16, then to 8-bit integers": lambda weight: to_integers(8, weight.bfloat16().float()),
    "4-bit integers": partial(to_integers, 4),
    "8-bit integers, a scale for each row": partial(to_integers, 8, block=None),
    "float8": to_float8,
    "bfloat16": lambda weight: weight.bfloat16().float(),
}


def scaled_fault(model: Any, name: str, change: float) -> SimulatedFault:
    """Return the fault that a stored fingerprint stands for, starting at a relative `change`."""
    words = partial(describe, name)
    if name == "rope-theta":

        def theta(size: float) -> ModelChange:
            return faults.rope_theta(model, math.exp(size))

        def with_value(size: float) -> str:
            settings = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
            return words(math.expm1(size)) + _values(settings.get("rope_theta"), math.exp(size))

        return SimulatedFault("rope-theta", with_value, theta, size=math.log1p(max(change, -0.999)), sizes=(-9, 9))
    if name == "norm-epsilon":
        right = next((getattr(*each) for each in architecture.epsilons(model)), None)
        return SimulatedFault(
            "norm-epsilon",
            lambda size: words(size) + _values(right, 1 + size),
            lambda size: faults.norm_epsilon(model, 1 + size),
            size=max(change, -0.99),
            sizes=(-0.9999, 1e9),
        )
    if name == "attention-scale":
        return SimulatedFault(
            "attention-scale", words, lambda size: faults.attention_scale(model, 1 + size), size=change
        )
    block = next(block for block in architecture.blocks(model) if block.name == name)
    return SimulatedFault("layer", words, lambda size: faults.block_scale(block, 1 + size), size=change, where=name)


def _values(right: float | None, factor: float) -> str:
    return f" (about {float(f'{right * factor:.2g}'):g}, where the model has {right:g})" if right else ""


def model_faults(reference: Reference) -> Iterator[SimulatedFault]:
    """Yield every whole-model fault. One with a size comes at several, since a large one looks unlike a small one."""
    model = reference.model
    starts: dict[str, tuple[float, ...]] = {}
    if architecture.frequencies(model):
        starts["rope-theta"] = (-0.99, -0.9, -0.5, 2, 49)
    if architecture.epsilons(model):
        starts["norm-epsilon"] = (9, 999, 30_000)
    if scales := architecture.attention_scales(model):
        starts["attention-scale"] = (-0.7, -0.3, 0.5, 1 / getattr(*scales[0]) - 1 or 3)
    yield from (scaled_fault(model, name, change) for name, sizes in starts.items() for change in sizes)
    yield from (fixed_fault(name, words, change) for name, words, change in replacements(model))
    yield from _prompts(reference)


def fixed_fault(name: Name, words: str, change: ModelChange, where: str | None = None) -> SimulatedFault:
    """Return a fault that has no size."""
    return SimulatedFault(name, lambda _: words, lambda _: change, where=where)


def replacements(model: Any) -> Iterator[tuple[Name, str, ModelChange]]:
    """Return the faults that replace a computation with another."""
    tried: list[tuple[Name, str, ModelChange]] = [
        ("head-mapping", "the KV heads are tiled, where they should be grouped", faults.tiled_heads(model)),
        ("head-mapping", "Q and K have RoPE's other layout within a head", faults.rope_layout(model)),
    ]
    for name, words in _ACTIVATIONS.items():
        tried.append(("activation", f"the activation is {words}", faults.activation(model, name)))
    weights = [product.weight for product in architecture.linear_modules(model)[:1]]
    is_bfloat16 = all(torch.equal(weight, weight.bfloat16().float()) for weight in weights)
    for words, rounding in _ROUNDINGS.items():
        if is_bfloat16 and words.startswith("bfloat16"):
            continue
        tried.append(("precision", f"the weights are rounded to {words}", faults.rounded_weights(model, rounding)))
    int8 = partial(to_integers, 8)
    everything = ModelChange(faults.rounded_weights(model, int8).edits + faults.rounded_tables(model, int8).edits)
    tried.append(("precision", "the weights and embeddings are rounded to 8-bit integers", everything))
    return (each for each in tried if each[2])


def _prompts(reference: Reference) -> Iterator[SimulatedFault]:
    def altered(words: str, alter: Callable[[list[int]], list[int]]) -> SimulatedFault:
        return SimulatedFault("prompt-tokens", lambda _: words, prompt=alter)

    sources = (reference.model.config.get_text_config(), reference.tokenizer)
    named = [getattr(source, name, None) for name in ("bos_token_id", "pad_token_id") for source in sources]
    ends = reference.job.eos_ids[:1]
    for token in dict.fromkeys([*(each for each in named if isinstance(each, int)), *ends, 0]):
        if 0 <= token < reference.vocab_size:
            yield altered(f"an extra token, ID {token}, is put before the prompt", partial(list.__add__, [token]))
    if ends:
        yield altered(f"the end token, ID {ends[0]}, is put after the prompt", lambda ids: ids + ends)
    yield altered("the prompt's first token is dropped", lambda ids: ids[1:])
    yield altered("the prompt's first token is doubled", lambda ids: ids[:1] + ids)
