"""A wrong constant: RoPE's theta, the norms' epsilon, or the scale of the attention scores or of the logits."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from parity.explain.simulation.fault import SimulatedFault, fixed_fault
from parity.explain.simulation.rope import rope_settings, with_settings
from parity.judge.known_faults import ATTENTION_SCALE, CONSTANTS, LOGIT_SCALE, NORM_EPSILON, ROPE_THETA, KnownFault
from parity.reference import architecture
from parity.reference.faults import PLANT, rope_theta
from parity.reference.patching import ModelChange

SIMULATED = (*CONSTANTS, LOGIT_SCALE)
_USUAL_THETA = 10_000


def faults(model: Any) -> Iterator[SimulatedFault]:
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
