"""The norms of the queries and keys: left out, misplaced, or over the wrong channels."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, fixed_fault
from parity.reference import architecture
from parity.reference.patching import Edit, on_attention


def faults(model: Any) -> Iterator[SimulatedFault]:
    queries = _norms(model, ("q_norm", "q_layernorm", "qk_norm", "q_a_layernorm"))
    keys = _norms(model, ("k_norm", "k_layernorm", "kv_a_layernorm"))
    both = [*queries.values(), *keys.values()]
    for words, norms in (("Q and K are", both), ("Q is", queries.values()), ("K is", keys.values())):
        edits = [(norm, "forward", lambda states: states) for norm in norms]
        yield from fixed_fault("qk-norm", f"{words} not normalized", edits)
    if not both or not all("RMS" in type(norm).__name__ and hasattr(norm, "weight") for norm in both):
        return
    plain: list[Edit] = [(norm, "forward", partial(_normalized, norm)) for norm in both]
    yield from fixed_fault("qk-norm", "the weights of the norms of Q and K are ignored", plain)
    if all(hasattr(module, "head_dim") for module in queries):
        after = on_attention(partial(_weighted, _gains(queries), _gains(keys), {}))
        yield from fixed_fault("qk-norm", "Q and K are normalized after RoPE, and not before it", [*plain, after])
        wide = [(module, norm) for module, norm in [*queries.items(), *keys.items()] if _is_wide(module, norm)]
        edits = [(norm, "forward", partial(_by_head, norm, _gain(norm), module.head_dim)) for module, norm in wide]
        yield from fixed_fault("qk-norm", "Q and K are normalized head by head, and not over all heads at once", edits)


def _norms(model: Any, names: tuple[str, ...]) -> dict[Any, Any]:
    """Return the norm with one of these names, by attention module."""
    modules = (block.module for block in architecture.blocks(model, "attention"))
    return {module: norm for module in modules if (norm := architecture.child(module, names)) is not None}


def _is_wide(module: Any, norm: Any) -> bool:
    return bool(len(norm.weight) > module.head_dim)


def _gain(norm: Any) -> Tensor:
    """Return what a norm multiplies by, whether it stores that or one less."""
    gain: Tensor = norm(torch.full_like(norm.weight, 1e4))
    return gain


def _gains(norms: dict[Any, Any]) -> dict[Any, Tensor]:
    return {module: _gain(norm).view(-1, 1, module.head_dim) for module, norm in norms.items()}


def _normalized(norm: Any, states: Tensor) -> Tensor:
    epsilon = getattr(norm, "variance_epsilon", None) or norm.eps
    return torch.nn.functional.rms_norm(states.float(), states.shape[-1:], eps=epsilon).to(states.dtype)


def _by_head(norm: Any, gain: Tensor, size: int, states: Tensor) -> Tensor:
    return _normalized(norm, states.unflatten(-1, (-1, size))).flatten(-2) * gain.to(states.dtype)


def _weighted(
    of_queries: dict[Any, Tensor],
    of_keys: dict[Any, Tensor],
    latest: dict[Any, Tensor],
    attend: Any,
    module: Any,
    queries: Tensor,
    keys: Tensor,
    *rest: Any,
    **named: Any,
) -> Any:
    """A rotation keeps a vector's length, so only the norms' weights have to move behind RoPE."""
    kind = getattr(module, "layer_type", None)
    if module in of_keys:  # the other layers reuse the keys of the last one of their kind
        latest[kind] = of_keys[module]
    return attend(module, queries * of_queries[module].to(keys), keys * latest[kind].to(keys), *rest, **named)
