"""The soft caps on attention scores and on logits."""

from collections.abc import Iterator
from typing import Any

from parity.explain.simulation.fault import SimulatedFault, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.patching import Edit

_ON_SCORES, _ON_LOGITS = "attn_logit_softcapping", "final_logit_softcapping"
_GEMMA2_CAP = 30.0


def faults(model: Any) -> Iterator[SimulatedFault]:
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
