"""A wrong constant: RoPE's theta, the norms' epsilon, or the scale of the attention scores or of the logits."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from parity.explain.simulation.fault import SimulatedFault, fixed_fault
from parity.explain.simulation.rope import rope_settings, with_settings
from parity.judge.fingerprints import describe
from parity.reference import architecture
from parity.reference.faults import attention_scale, norm_epsilon, rope_theta
from parity.reference.patching import ModelChange

NAMES = ("rope-theta", "norm-epsilon", "attention-scale", "logit-scale")
_USUAL_THETA = 10_000


def faults(model: Any) -> Iterator[SimulatedFault]:
    """Each constant comes at several sizes, since a large change looks unlike a small one."""
    config, starts = model.config.get_text_config(), dict[str, list[float]]()
    thetas = {kind: each["rope_theta"] for kind, each in rope_settings(config).items()}
    if architecture.frequencies(model):
        starts["rope-theta"] = [0.01, 0.1, 0.5, 3, 50, *(_USUAL_THETA / theta for theta in thetas.values())]
    if architecture.epsilons(model):
        starts["norm-epsilon"] = [10, 1000, 30_000]
    if scales := architecture.attention_scales(model):
        module, scale = scales[0][0], getattr(*scales[0])
        starts["attention-scale"] = [0.3, 0.7, 1.5, 1 / scale, getattr(module, "head_dim", 1) ** -0.5 / scale]
    starts["logit-scale"] = [getattr(config, "logits_scaling", None) or 1, 1 / getattr(config, "logit_scale", 1), 1.2]
    for name, factors in starts.items():
        distinct = {round(factor, 6): factor for factor in factors}
        yield from (wrong_constant(model, name, factor - 1) for key, factor in distinct.items() if key != 1)
    for theta in set(thetas.values()) if len(set(thetas.values())) > 1 else ():
        edits = with_settings(model, {kind: {"rope_theta": theta} for kind in thetas})
        words = f"RoPE theta is {theta:g} in every layer, although local and global layers each have their own"
        yield from fixed_fault("rope-theta", words, edits, beyond=0)


def wrong_constant(model: Any, name: str, change: float) -> SimulatedFault:
    """Return the fault of one of `NAMES`, starting at a relative `change`."""
    words = partial(describe, name)
    if name == "rope-theta":
        return _wrong_theta(model, change)
    if name == "norm-epsilon":
        right = next((getattr(*each) for each in architecture.epsilons(model)), None)
        return SimulatedFault(
            "norm-epsilon",
            lambda size: words(size) + _values(right, 1 + size),
            lambda size: norm_epsilon(model, 1 + size),
            size=max(change, -0.99),
            sizes=(-0.9999, 1e9),
        )
    if name == "attention-scale":
        return SimulatedFault("attention-scale", words, lambda size: attention_scale(model, 1 + size), size=change)
    return SimulatedFault("logit-scale", words, lambda size: _logit_scale(model, 1 + size), size=change)


def _wrong_theta(model: Any, change: float) -> SimulatedFault:
    settings = rope_settings(model.config.get_text_config())

    def changed(size: float) -> ModelChange:
        # Scaled RoPE derives its bands from theta, so its table is made anew where that is possible.
        thetas = {kind: {"rope_theta": each["rope_theta"] * math.exp(size)} for kind, each in settings.items()}
        return ModelChange(with_settings(model, thetas)) or rope_theta(model, math.exp(size))

    def words(size: float) -> str:
        return describe("rope-theta", math.expm1(size)) + _values(
            settings.get("", {}).get("rope_theta"), math.exp(size)
        )

    return SimulatedFault("rope-theta", words, changed, size=math.log1p(max(change, -0.9999)), sizes=(-9, 9), beyond=0)


def _logit_scale(model: Any, factor: float) -> ModelChange:
    forward = model.forward

    def scaled(*arguments: Any, **named: Any) -> Any:
        output = forward(*arguments, **named)
        output.logits = output.logits * factor
        return output

    return ModelChange([(model, "forward", scaled)])


def _values(right: float | None, factor: float) -> str:
    return f" (about {float(f'{right * factor:.2g}'):g}, where the model has {right:g})" if right else ""
