"""A wrong constant: RoPE's theta or scaling, the norms' epsilon, or the scale of the scores or of the logits."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault, sized_faults
from parity.judge.known_faults import ATTENTION_SCALE, CONSTANTS, LOGIT_SCALE, NORM_EPSILON, ROPE_THETA, KnownFault
from parity.reference import architecture
from parity.reference.faults import PLANT, rope_theta
from parity.reference.patching import Edit, ModelChange

SIMULATED = (*CONSTANTS, LOGIT_SCALE)
_USUAL_THETA = 10_000
Settings = dict[str, Any]


def constant_faults(model: Any) -> Iterator[SimulatedFault]:
    """Each constant comes at several sizes, since a large change looks unlike a small one."""
    config, starts = model.config.get_text_config(), dict[KnownFault, list[float]]()
    thetas = {kind: each["rope_theta"] for kind, each in rope_settings(config).items()}
    if architecture.frequencies(model):
        starts[ROPE_THETA] = [0.01, 0.1, 0.5, 3, 50, *(_USUAL_THETA / theta for theta in thetas.values())]
    if architecture.epsilons(model):
        starts[NORM_EPSILON] = [10, 1000, 30_000]
    if scales := architecture.attention_scales(model):
        module, scale = scales[0][0], getattr(*scales[0])
        starts[ATTENTION_SCALE] = [0.3, 0.7, 1.5, 1 / scale, getattr(module, "head_dim", 1) ** -0.5 / scale]
    starts[LOGIT_SCALE] = [getattr(config, "logits_scaling", None) or 1, 1 / getattr(config, "logit_scale", 1), 1.2]
    for fault, factors in starts.items():
        distinct = {round(factor, 6): factor for factor in factors}
        yield from (wrong_constant(model, fault, factor - 1) for key, factor in distinct.items() if key != 1)
    for theta in set(thetas.values()) if len(set(thetas.values())) > 1 else ():
        edits = with_settings(model, {kind: {"rope_theta": theta} for kind in thetas})
        words = f"RoPE theta is {theta:g} in every layer, although local and global layers each have their own"
        yield from fixed_fault(ROPE_THETA.cause, words, edits, beyond=0)


def wrong_constant(model: Any, fault: KnownFault, change: float) -> SimulatedFault:
    """Return one of the `SIMULATED` faults, starting at a relative `change`."""
    if fault is ROPE_THETA:
        return _wrong_theta(model, change)
    simulated = SimulatedFault(fault.cause, fault.describe, lambda size: PLANT[fault](model, 1 + size), size=change)
    if fault is not NORM_EPSILON:
        return simulated
    right = next((getattr(*each) for each in architecture.epsilons(model)), None)

    def words(size: float) -> str:
        return fault.describe(size) + _values(right, 1 + size)

    return replace(simulated, words=words, size=max(change, -0.99), sizes=(-0.9999, 1e9))


def _wrong_theta(model: Any, change: float) -> SimulatedFault:
    settings = rope_settings(model.config.get_text_config())

    def changed(size: float) -> ModelChange:
        # Scaled RoPE derives its bands from theta, so its table is made anew where that is possible.
        thetas = {kind: {"rope_theta": each["rope_theta"] * math.exp(size)} for kind, each in settings.items()}
        return ModelChange(with_settings(model, thetas)) or rope_theta(model, math.exp(size))

    def words(size: float) -> str:
        return ROPE_THETA.describe(math.expm1(size)) + _values(settings.get("", {}).get("rope_theta"), math.exp(size))

    return SimulatedFault(
        ROPE_THETA.cause, words, changed, size=math.log1p(max(change, -0.9999)), sizes=(-9, 9), beyond=0
    )


def _values(right: float | None, factor: float) -> str:
    return f" (about {float(f'{right * factor:.2g}'):g}, where the model has {right:g})" if right else ""


def rope_scaling_faults(model: Any) -> Iterator[SimulatedFault]:
    settings = rope_settings(model.config.get_text_config())
    scaled = {kind: each for kind, each in settings.items() if each.get("rope_type", "default") != "default"}
    if not scaled:
        return
    own = next(iter(scaled.values()))
    name = own["rope_type"]

    def fault(words: str, change: Settings, **more: Any) -> list[SimulatedFault]:
        edits = with_settings(model, dict.fromkeys(scaled, change))
        return fixed_fault("rope-scaling", words, edits, **{"beyond": 0} | more)

    plain = {"rope_type": "default"}
    yield from fault(f"RoPE's {name} scaling is ignored", plain)
    if name in ("yarn", "longrope"):
        yield from fault(f"the attention factor of RoPE's {name} scaling is left out", {"attention_factor": 1.0})
    if name == "yarn":
        yield from fault("YaRN's bands are rounded otherwise (`truncate`)", {"truncate": not own.get("truncate", True)})
        # Latent attention keeps YaRN's factor in its own scale.
        unscaled = [(each, "scaling", each.qk_head_dim**-0.5) for each in architecture.having(model, "qk_head_dim")]
        yield from fixed_fault("rope-scaling", "YaRN's mscale is left out of the attention scale", unscaled, beyond=0)
        edits = unscaled and unscaled + with_settings(model, dict.fromkeys(scaled, plain))
        yield from fixed_fault("rope-scaling", "RoPE's yarn scaling is ignored, with its mscale", edits, beyond=0)
    if name == "longrope":
        switch = own["original_max_position_embeddings"]
        yield from fault("LongRoPE keeps its short factors", {"long_factor": own["short_factor"]}, **beyond(switch))
        yield from fault("LongRoPE always uses its long factors", {"short_factor": own["long_factor"]})
    elif factor := own.get("factor"):
        if name != "linear":
            yield from fault(f"RoPE is scaled linearly, where the model has {name} scaling", {"rope_type": "linear"})
        yield from sized_faults(
            "rope-scaling",
            f"the factor of RoPE's {name} scaling",
            lambda times: with_settings(model, {kind: {"factor": factor * times} for kind in scaled}),
            (0.5, 4),
            sizes=(1 / factor - 1, 1e3),
            beyond=0,
        )
    if others := settings.keys() - scaled.keys():
        scaling = {key: value for key, value in own.items() if key != "rope_theta"}
        edits = with_settings(model, dict.fromkeys(others, scaling))
        yield from fixed_fault("rope-scaling", "RoPE is scaled in layers that have no scaling", edits, beyond=0)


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
