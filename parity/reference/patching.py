"""Changing a loaded model's modules for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from parity.reference import architecture
from parity.reference.widening import WidenedTensor

Edit = tuple[Any, str, Any]
"""A module, one of its attributes, and the value to give it."""


@dataclass(frozen=True, slots=True)
class ModelChange:
    """The edits that make one fault. It is empty, and false, if the model lacks that part."""

    edits: list[Edit] = field(default_factory=list)
    first_layer: int = 0
    """The layers before this one compute what they did without it."""

    def __bool__(self) -> bool:
        return bool(self.edits)


@contextmanager
def applied(edits: Iterable[Edit]) -> Iterator[None]:
    """Make the edits for the length of a `with` block."""
    with ExitStack() as undo:
        for module, name, value in edits:
            if callable(getattr(type(module), name, None)) and name not in vars(module):
                undo.callback(delattr, module, name)
            else:
                undo.callback(setattr, module, name, getattr(module, name))
            setattr(module, name, value)
        yield


def on_output(module: Any, alter: Callable[[Tensor], Tensor]) -> Edit:
    """Return an edit that passes a module's output through `alter`."""
    forward = module.forward

    def altered(*arguments: Any, **named: Any) -> Any:
        output = forward(*arguments, **named)
        return architecture.with_tensor(output, alter(architecture.first_tensor(output)))

    return module, "forward", altered


def on_input(module: Any, alter: Callable[[Tensor], Tensor]) -> Edit:
    """Return an edit that passes a module's input through `alter`."""
    forward = module.forward
    return module, "forward", lambda states: forward(alter(states))


def on_weights(module: Any, names: Iterable[str], alter: Callable[[Tensor], Tensor]) -> Edit:
    """Return an edit that alters some of a module's weights only while it runs, so that no copy is held for long."""
    forward, paths = module.forward, [name.rpartition(".") for name in names]

    def altered_weight(owner: Any, name: str) -> Edit:
        weight = getattr(owner, name)
        weight = weight.converted() if isinstance(weight, WidenedTensor) else weight
        return owner, name, nn.Parameter(alter(weight).to(weight.dtype), requires_grad=False)

    def altered(*arguments: Any, **named: Any) -> Any:
        with applied([altered_weight(module.get_submodule(owner), name) for owner, _, name in paths]):
            return forward(*arguments, **named)

    return module, "forward", altered


def on_attention(replacement: Callable[..., Any]) -> Edit:
    """Return an edit that replaces the attention function, whichever implementation the model has.

    `replacement` takes that function, and then its arguments: the module, the queries, keys and values as
    [batch, head, token, channel], and the mask.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    choose = ALL_ATTENTION_FUNCTIONS.get_interface
    return ALL_ATTENTION_FUNCTIONS, "get_interface", lambda *names: partial(replacement, choose(*names))
