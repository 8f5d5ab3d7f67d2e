"""Changing RoPE's settings, or the positions that it is given."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from parity.reference import architecture
from parity.reference.patching import Edit

Settings = dict[str, Any]


def rope_settings(config: Any) -> dict[str, Settings]:
    """Return RoPE's settings by the kind of layer, which is "" if all layers have the same."""
    settings = getattr(config, "rope_parameters", None) or {}
    if "rope_theta" in settings:
        return {"": settings}
    return {kind: each for kind, each in settings.items() if isinstance(each, dict)}


def with_settings(model: Any, changes: dict[str, Settings]) -> list[Edit]:
    """Return the edits that compute RoPE from other settings, which are given by the kind of layer."""
    edits: list[Edit] = []
    for module in architecture.rotary_modules(model) if changes else ():
        if hasattr(module, "config"):
            config = copy.deepcopy(module.config)
            for kind, settings in rope_settings(config).items():
                settings.update(changes.get(kind, {}))
            edits.append((module, "forward", _rebuilt(module, config).to(model.device).forward))
    return edits


def _rebuilt(module: Any, config: Any) -> Any:
    """Return a rotary module of the same class for another config."""
    rebuilt, name = type(module)(config), "full_attention_inv_freq"
    # In transformers 5.12, Gemma 4's global layers get their wider heads only with their own kind of RoPE.
    if hasattr(rebuilt, name) and len(getattr(rebuilt, name)) != len(getattr(module, name)):
        config.head_dim = getattr(config, "global_head_dim", config.head_dim)
        setattr(rebuilt, name, getattr(type(module)(config), name))
    return rebuilt


def with_positions(model: Any, alter: Callable[[Tensor], Tensor]) -> list[Edit]:
    """Return the edits that pass RoPE's positions through `alter`."""

    def altered(forward: Any, states: Tensor, position_ids: Tensor, *arguments: Any, **named: Any) -> Any:
        return forward(states, alter(position_ids), *arguments, **named)

    return [(module, "forward", partial(altered, module.forward)) for module in architecture.rotary_modules(model)]
