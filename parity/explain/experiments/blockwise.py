"""Comparing the in-process engine with the reference block by block, feeding both the same input."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity.explain.causes import Cause
from parity.reference import architecture
from parity.reference.patching import applied

_HEADROOM = 3
_FINEST = 2.0**-9
"""A float32 block may differ from the reference's by this share of what bfloat16 would cost."""


@dataclass(frozen=True, slots=True)
class BlockComparison:
    name: str
    error: float
    """Relative to the size of the output."""
    limit: float


class _Rounding(TorchFunctionMode):
    """Rounds every operand and result to bfloat16, which shows how sensitive a float32 block is."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "").endswith("_"):  # in place, or a property
            return func(*args, **(kwargs or {}))
        return _rounded(func(*_mapped(_rounded, args), **(kwargs or {})))


def _rounded(value: Any) -> Any:
    return value.bfloat16().float() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(_mapped(function, each) for each in value)
    return function(value)


def _parts(model: Any) -> Iterator[tuple[str, Any]]:
    """Yield the name and module of every block and norm of every layer."""
    names = {block.module: block.name for block in architecture.blocks(model)}
    for number, layer in enumerate(architecture.layers(model)):
        for name, module in layer.named_children():
            if module in names or "Norm" in type(module).__name__:
                yield names.get(module, f"layers.{number}.{name}"), module


@torch.no_grad()
def compare(reference: Any, model: Any, ids: list[int]) -> list[BlockComparison]:
    """Compare each part, in the order in which they run. `model` may have another dtype, device and attention."""
    inputs: dict[str, tuple[tuple[Any, ...], dict[str, Any]]] = {}

    def kept(name: str, forward: Any, *arguments: Any, **named: Any) -> Any:
        inputs[name] = arguments, named
        return forward(*arguments, **named)

    ours, theirs = dict(_parts(reference)), dict(_parts(model))
    with applied([(module, "forward", partial(kept, name, module.forward)) for name, module in ours.items()]):
        reference.get_decoder()(input_ids=torch.tensor([ids], device=reference.device), use_cache=False)
    wanted, comparisons = dict(inputs), list[BlockComparison]()
    coarseness = max(torch.finfo(model.dtype).eps / torch.finfo(torch.bfloat16).eps, _FINEST)

    def compared(name: str, forward: Any, *arguments: Any, **named: Any) -> Any:
        # Only the hidden states are replaced: masks and tables keep the form that this model gives them.
        given, given_by_name = wanted[name]
        right = architecture.first_tensor(ours[name](*given, **given_by_name))
        with _Rounding():
            rough = architecture.first_tensor(ours[name](*given, **given_by_name))
        states = (given[0] if given else given_by_name["hidden_states"]).to(model.device, model.dtype)
        output = forward(states, *arguments[1:], **named) if arguments else forward(**named | {"hidden_states": states})
        limit = _HEADROOM * coarseness * _error(rough, right)
        comparisons.append(BlockComparison(name, _error(architecture.first_tensor(output).to(right), right), limit))
        return output

    with applied([(module, "forward", partial(compared, name, module.forward)) for name, module in theirs.items()]):
        model.get_decoder()(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return comparisons


def _error(found: Tensor, right: Tensor) -> float:
    """Return the mean relative error by token, so that the first token's huge activations do not dominate."""
    return float(((found - right).norm(dim=-1) / right.norm(dim=-1).clamp(min=1e-20)).mean().nan_to_num(nan=1e9))


def first_wrong(comparisons: list[BlockComparison]) -> Cause | None:
    """Return the first part whose error is over its limit, as a cause."""
    if not (wrong := [each for each in comparisons if each.error > each.limit]):
        return None
    first = wrong[0]
    others = (
        f"{len(wrong) - 1} of the other {len(comparisons) - 1} parts are also wrong" if wrong[1:] else "no other is"
    )
    evidence = (
        f"fed the reference's input, its output is off by {first.error:.2%} where rounding explains "
        f"{first.limit:.2%}, and {others}"
    )
    return Cause("layer", f"{first.name} is the first part to go wrong", evidence, first.name)
