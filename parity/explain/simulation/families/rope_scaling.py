"""RoPE's scaling for long contexts: ignored, or applied only in part."""

from collections.abc import Iterator
from typing import Any

from parity.explain.simulation.fault import SimulatedFault, beyond, fixed_fault, sized_faults
from parity.explain.simulation.rope import Settings, rope_settings, with_settings
from parity.reference import architecture


def faults(model: Any) -> Iterator[SimulatedFault]:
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
