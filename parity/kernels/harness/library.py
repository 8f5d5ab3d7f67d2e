"""Finding out how much of its work a kernel leaves to torch, which is the baseline's library."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from parity.kernels.harness.task import Tensors

_PRODUCTS = ("mm", "attention", "convolution")
"""A part of the name of each operator that the vendor's library computes."""


class TorchCalls(TorchDispatchMode):
    """While it is entered, follows the inputs through torch's own operators."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Tensors) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.products: set[str] = set()
        self._inputs = {_memory(tensor) for tensor in inputs.values()}
        self._computed: set[int] = set()
        """The memory that torch has filled with something that it worked out from the inputs."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A compiled function runs as it always does."""
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Shielding this class from torch.compile would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "namespace", None) != "aten" or func.is_view:
            return result
        name = func.overloadpacket.__name__
        if any(word.endswith(_PRODUCTS) for word in name.split("_")):
            self.products.add(name)
        takes_only_a_shape = name.startswith("new_") or name.endswith("_like")
        if _memories((args, kwargs)) & (self._inputs | self._computed) and not takes_only_a_shape:
            self._computed |= _memories(result)
        else:
            self._computed -= _memories(result)
        return result

    def computed(self, outputs: Tensors) -> bool:
        return _memories(outputs) <= self._computed


def _memory(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _memories(values: object) -> set[int]:
    plain = (leaf for leaf in tree_leaves(values) if type(leaf) is torch.Tensor and leaf.layout == torch.strided)
    return set(map(_memory, plain))
