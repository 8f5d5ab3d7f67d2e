"""The routing of a mixture of experts: its weights, its bias, its scale and its shared expert."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault, fixed_fault, sized_faults
from parity.reference import architecture
from parity.reference.patching import Edit, on_output, on_weights

_BIAS = "e_score_correction_bias"
_SCORES: dict[str, Callable[[Any, Tensor], Tensor]] = {
    "a softmax over all experts": lambda _, logits: logits.softmax(-1),
    "a sigmoid": lambda _, logits: logits.sigmoid(),
    "the biased scores that choose the experts": lambda router, logits: logits.sigmoid() + getattr(router, _BIAS),
}


def routing_faults(model: Any) -> Iterator[SimulatedFault]:
    if not (blocks := architecture.blocks(model, "experts")):
        return
    routers = _children([architecture.layers(model)[block.layer] for block in blocks], ("gate", "router"))
    yield from _choices(model, routers)
    yield from _weights(model, routers)
    scale = next((each.routed_scaling_factor for each in architecture.having(model, "routed_scaling_factor")), 1)
    routed = _children(architecture.layers(model), ("experts",))
    yield from sized_faults("moe-routing", "the routed experts' sum", partial(_scaled, routed), (1 / scale, scale, 0.7))
    shared = _children(architecture.layers(model), ("shared_expert", "shared_experts", "shared_mlp"))
    yield from sized_faults("moe-routing", "the shared expert", partial(_scaled, shared), (0, scale))
    gates = _children(architecture.layers(model), ("shared_expert_gate",))
    edits = [on_output(gate, lambda logits: torch.full_like(logits, 1e4)) for gate in gates]
    yield from fixed_fault("moe-routing", "the shared expert's gate is ignored", edits)


def _children(layers: list[Any], names: tuple[str, ...]) -> list[Any]:
    return [module for layer in layers for name, module in layer.named_modules() if name.split(".")[-1] in names]


def _scaled(modules: Iterable[Any], factor: float) -> list[Edit]:
    return [on_output(module, lambda states: states * factor) for module in modules]


def _choices(model: Any, routers: list[Any]) -> Iterator[SimulatedFault]:
    """Yield the faults that change which experts are chosen."""
    edits = [(each, _BIAS, _zeros(getattr(each, _BIAS))) for each in architecture.having(model, _BIAS)]
    edits += [
        on_weights(each, ["bias"], torch.zeros_like) for each in routers if getattr(each, "bias", None) is not None
    ]
    yield from fixed_fault("moe-routing", "the router's bias is ignored", edits)
    grouped = [each for each in routers if getattr(each, "topk_group", 1) < getattr(each, "num_group", 1)]
    edits = [(each, "topk_group", each.num_group) for each in grouped]
    yield from fixed_fault("moe-routing", "the router ignores the experts' groups", edits)
    for step, words in ((-1, "fewer"), (1, "more")):
        counted = [each for each in routers if 0 < getattr(each, "top_k", -1) + step <= getattr(each, "num_experts", 0)]
        edits = [(each, "top_k", each.top_k + step) for each in counted]
        yield from fixed_fault("moe-routing", f"each token is sent to one expert {words}", edits)


def _zeros(tensor: Tensor) -> Tensor:
    """torch replaces a parameter only with a parameter, and a buffer only with a plain tensor."""
    zeros = torch.zeros_like(tensor)
    return torch.nn.Parameter(zeros, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else zeros


def _weights(model: Any, routers: list[Any]) -> Iterator[SimulatedFault]:
    """Yield the faults that change how much each chosen expert counts."""
    if switched := architecture.having(model, "norm_topk_prob"):
        is_on = switched[0].norm_topk_prob
        words = "not renormalized" if is_on else "renormalized, which this model does not do"
        edits: list[Edit] = [(each, "norm_topk_prob", not is_on) for each in switched]
        yield from fixed_fault("moe-routing", f"the chosen experts' weights are {words}", edits)
    for source, scores in _SCORES.items():
        fitting = [each for each in routers if "biased" not in source or hasattr(each, _BIAS)]
        for renormalize in (True, False):
            edits = [
                (each, "forward", partial(_reweighted, each, each.forward, scores, renormalize)) for each in fitting
            ]
            words = f"the experts' weights come from {source}, and are {'not ' * (not renormalize)}renormalized"
            yield from fixed_fault("moe-routing", words, edits)


def _reweighted(
    router: Any, forward: Any, scores: Callable[[Any, Tensor], Tensor], renormalize: bool, *arguments: Any
) -> Any:
    output = forward(*arguments)
    if not (isinstance(output, tuple) and len(output) == 3):
        return output  # this router does not give its logits, weights and choices
    logits, own, chosen = output
    weights = scores(router, logits.float()).gather(-1, chosen)
    weights = weights / weights.sum(-1, keepdim=True) if renormalize else weights
    return logits, (weights * getattr(router, "routed_scaling_factor", 1)).to(own.dtype), chosen
