"""Faults inside attention: in the layout of its heads, the norms of Q and K, its sinks and the soft caps."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.patching import Edit, on_attention, on_output, on_weights

_ON_SCORES, _ON_LOGITS = "attn_logit_softcapping", "final_logit_softcapping"
_GEMMA2_CAP = 30.0


def head_faults(model: Any) -> Iterator[SimulatedFault]:
    heads, groups = architecture.head_counts(model)
    if groups not in (1, heads) and architecture.blocks(model, "attention"):
        words = "the KV heads are tiled, where they should be grouped"
        yield from fixed_fault("head-mapping", words, [on_attention(_tiled)])
    words = "Q and K have RoPE's other layout within a head"
    for inverse in (False, True) if architecture.frequencies(model) else ():
        yield from fixed_fault("head-mapping", words, _other_layout(model, inverse))
    config = model.config.get_text_config()
    if getattr(config, "rope_interleave", None) is not None:
        yield from fixed_fault("head-mapping", words, [(config, "rope_interleave", not config.rope_interleave)])


def _tiled(attend: Any, module: Any, queries: Tensor, keys: Tensor, *rest: Any, **named: Any) -> Any:
    """Make query head h read key-value head h modulo their number, by moving it into that group and back."""
    order = torch.argsort(torch.arange(queries.shape[1], device=keys.device) % keys.shape[1], stable=True)
    output, _ = attend(module, queries[:, order], keys, *rest, **named)
    return output[:, :, order.argsort()], None


def _other_layout(model: Any, inverse: bool) -> Iterator[Edit]:
    """Make RoPE pair neighbouring channels in place of a head's two halves, or the reverse."""

    def permuted(size: int, states: Tensor) -> Tensor:
        shape = (2, size // 2) if inverse else (size // 2, 2)
        heads = states if states.shape[-1] == size else states.unflatten(-1, (-1, size))
        return torch.unflatten(heads, -1, shape).transpose(-1, -2).reshape(states.shape)

    for block in architecture.blocks(model, "attention"):
        for side in "qk" if hasattr(block.module, "head_dim") else ():
            before_rope = architecture.child(block.module, (f"{side}_norm", f"{side}_layernorm", f"{side}_proj"))
            if before_rope is not None:
                yield on_output(before_rope, partial(permuted, block.module.head_dim))


def qk_norm_faults(model: Any) -> Iterator[SimulatedFault]:
    """The norms of the queries and keys are left out, misplaced, or over the wrong channels."""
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
        after = _gains_after_rope(_gains(queries), _gains(keys))
        yield from fixed_fault("qk-norm", "Q and K are normalized after RoPE, and not before it", [*plain, after])
        wide = [(module, norm) for module, norm in [*queries.items(), *keys.items()] if _is_wide(module, norm)]
        edits = [(norm, "forward", partial(_by_head, norm, _gain(norm), module.head_dim)) for module, norm in wide]
        yield from fixed_fault("qk-norm", "Q and K are normalized head by head, and not over all heads at once", edits)


def _norms(model: Any, names: tuple[str, ...]) -> dict[Any, Any]:
    """Return the norm with one of these names, by attention module."""
    norms = {block.module: architecture.child(block.module, names) for block in architecture.blocks(model, "attention")}
    return {module: norm for module, norm in norms.items() if norm is not None}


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


def _gains_after_rope(of_queries: dict[Any, Tensor], of_keys: dict[Any, Tensor]) -> Edit:
    """A rotation keeps a vector's length, so only the norms' weights have to move behind RoPE."""
    latest: dict[Any, Tensor] = {}

    def weighted(attend: Any, module: Any, queries: Tensor, keys: Tensor, *rest: Any, **named: Any) -> Any:
        kind = getattr(module, "layer_type", None)
        if module in of_keys:  # the other layers reuse the keys of the last one of their kind
            latest[kind] = of_keys[module]
        return attend(module, queries * of_queries[module].to(keys), keys * latest[kind].to(keys), *rest, **named)

    return on_attention(weighted)


def sink_faults(model: Any) -> Iterator[SimulatedFault]:
    """A sink is a learned logit for each head that takes a share of the softmax."""
    if not (modules := architecture.having(model, "sinks")):
        return
    windowed = [module for module in modules if getattr(module, "sliding_window", None)]
    others = [module for module in modules if module not in windowed]
    parts = {"": modules} | ({" in sliding layers": windowed, " in full layers": others} if windowed and others else {})
    for place, part in parts.items():
        edits = [on_weights(module, ["sinks"], partial(torch.full_like, fill_value=-1e4)) for module in part]
        yield from fixed_fault("attention-sinks", f"the attention sinks are ignored{place}", edits)
    yield from sized_faults(
        "attention-sinks",
        "the logit of each attention sink",
        lambda factor: [on_weights(module, ["sinks"], lambda sinks: sinks * factor) for module in modules],
        (0, getattr(modules[0], "scaling", 1)),
    )


def soft_cap_faults(model: Any) -> Iterator[SimulatedFault]:
    config = model.config.get_text_config()
    caps = {
        "the attention scores": [(module, _ON_SCORES) for module in architecture.having(model, _ON_SCORES)],
        "the logits": [(config, _ON_LOGITS)] if getattr(config, _ON_LOGITS, None) else [],
    }
    for capped, places in caps.items():

        def scaled(factor: float, places: list[tuple[Any, str]] = places) -> list[Edit]:
            return [(*place, getattr(*place) * factor) for place in places]

        words = f"the soft cap on {capped}"
        yield from fixed_fault("soft-cap", f"{words} is ignored", [(*place, None) for place in places])
        yield from sized_faults("soft-cap", words, scaled, (0.6,), sizes=(-0.97, 30))
    if getattr(config, _ON_LOGITS, 0) is None:
        words = f"the logits have a soft cap of {_GEMMA2_CAP:g}, and this model has none"
        yield from fixed_fault("soft-cap", words, [(config, _ON_LOGITS, _GEMMA2_CAP)])
    if all(caps.values()):
        edits = [(*place, None) for places in caps.values() for place in places]
        yield from fixed_fault("soft-cap", "both soft caps are ignored", edits)
