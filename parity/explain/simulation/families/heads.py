"""Heads that are matched or laid out wrongly."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, fixed_fault
from parity.reference import architecture
from parity.reference.patching import Edit, on_attention, on_output


def faults(model: Any) -> Iterator[SimulatedFault]:
    heads, groups = architecture.head_counts(model)
    if groups not in (1, heads) and architecture.blocks(model, "attention"):
        words = "the KV heads are tiled, where they should be grouped"
        yield from fixed_fault("head-mapping", words, [on_attention(_tiled)])
    words = "Q and K have RoPE's other layout within a head"
    for inverse in (False, True) if architecture.frequencies(model) else ():
        yield from fixed_fault("head-mapping", words, _other_layout(model, inverse))
    if getattr(config := model.config.get_text_config(), "rope_interleave", None) is not None:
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
