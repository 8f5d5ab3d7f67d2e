"""Changing a loaded model's modules for the length of a `with` block."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from parity.reference import architecture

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
            if name == "forward" and name not in vars(module):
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
