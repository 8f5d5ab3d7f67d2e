"""Making the reference round its activations and its KV cache as a quantized engine does."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.errors import BadInput
from parity.reference import architecture
from parity.reference.faults import rounded_everywhere
from parity.reference.patching import Edit, applied
from parity.reference.quantization.base import Rounding
from parity.reference.quantization.dequantize import EMBEDDINGS, HEADS

_IN_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(?P<layer>\d+)\.(?P<module>.+)\.[^.]+$")
_OF_EXPERTS = re.compile(r"\.experts\.|\.block_sparse_moe\.(input|output)_linear\.")
_LAST_PRODUCT = re.compile(r"\.(down_proj|w2\.|output_linear\.)")
_ROUTER = re.compile(r"\.(gate|router)\.")
_CACHE_ARGUMENTS = {"cache", "past_key_values", "layer_past"}
_DITHER = 0.03
"""Activations are moved by this share before they are rounded, which changes the error but not its size."""


class _RoundingCache:
    """Stands in for a KV cache during one prefill. It stores nothing, and gives back what a real one would."""

    def __init__(self, rounding: Rounding) -> None:
        self._rounding = rounding

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._rounding(keys), self._rounding(values)


def rounding_edits(
    model: Any, inputs: Mapping[str, Rounding], cache: Rounding | None, seed: int = 0, weights: Rounding | None = None
) -> list[Edit]:
    """Return the edits that round each tensor's inputs, by its name in the checkpoint, and the keys and values.

    With `weights`, every product in the layers has its weights and its inputs rounded in that way.
    Seed 0 rounds exactly. Any other seed gives errors of the same size in other directions, as another engine has.
    """
    generator = torch.Generator().manual_seed(seed) if seed else None
    edits = []
    if weights:
        edits = rounded_everywhere(model, partial(_rounded, weights, generator))
        matrices = [name for name, each in model.named_parameters() if each.ndim == 2 or ".experts." in name]
        inputs = {name: weights for name in matrices if _IN_LAYER.search(name) and not _ROUTER.search(name)}
    places = {place: rounding for name, rounding in inputs.items() for place in _products(model, name, inputs)}
    with applied(edits):
        edits = edits + [
            (module, method, wrap(getattr(module, method), partial(_rounded, rounding, generator)))
            for (module, method, wrap), rounding in places.items()
        ]
    return edits + (_cache_edits(model, _RoundingCache(partial(_rounded, cache, generator))) if cache else [])


def _rounded(rounding: Rounding, generator: torch.Generator | None, states: Tensor) -> Tensor:
    moved = exact = states.float()
    if generator:
        moved = exact * (1 + _DITHER * torch.randn(exact.shape[-1], generator=generator).to(exact.device))
    return (exact + (rounding(moved) - moved)).to(states.dtype)


def _before(method: Callable[..., Any], rounding: Rounding) -> Callable[..., Any]:
    return lambda states, *more, **named: method(rounding(states), *more, **named)


def _after(method: Callable[..., Any], rounding: Rounding) -> Callable[..., Any]:
    return lambda *arguments, **named: rounding(method(*arguments, **named))


def _products(model: Any, name: str, names: Mapping[str, Rounding]) -> list[tuple[Any, str, Any]]:
    """Return the module that multiplies with a tensor, the method to wrap, and the side of it on which to round."""
    head = model.get_output_embeddings()
    if name.endswith(HEADS):
        return [(head, "forward", _before)]
    if name.endswith(EMBEDDINGS):
        is_tied = getattr(model.config, "tie_word_embeddings", False) and not any(n.endswith(HEADS) for n in names)
        return [(head, "forward", _before)] if is_tied else []
    layers = architecture.layers(model)
    if not (found := _IN_LAYER.search(name)) or int(found["layer"]) >= len(layers):
        return []  # a table of positions, or a part that the text path does not run
    modules = dict(layers[int(found["layer"])].named_modules())
    own, experts = found["module"], next((modules[each] for each in modules if each.split(".")[-1] == "experts"), None)
    if not _OF_EXPERTS.search(name) or isinstance(modules.get(own), torch.nn.Linear):
        return [(modules[own], "forward", _before)] if own in modules else []
    # transformers fuses a layer's experts into one module, whose gate gives the last product its inputs.
    method, side = ("_apply_gate", _after) if _LAST_PRODUCT.search(name) else ("forward", _before)
    return [(experts, method, side)] if hasattr(experts, method) else []


def _cache_edits(model: Any, cache: _RoundingCache) -> list[Edit]:
    def with_cache(forward: Callable[..., Any], key: str, *arguments: Any, **named: Any) -> Any:
        return forward(*arguments, **named | {key: cache})

    edits = []
    for module in (block.module for block in architecture.blocks(model) if block.kind == "attention"):
        keys = inspect.signature(type(module).forward).parameters.keys() & _CACHE_ARGUMENTS
        edits += [(module, "forward", partial(with_cache, module.forward, key)) for key in keys]
    if not edits:
        raise BadInput("parity cannot find this architecture's KV cache, so its targets cannot declare `kv_cache`.")
    return edits
