"""16-bit matrix products at the speed of float32, for CPUs that have no instructions for them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from parity.reference.widening import IN_ONEDNN, WidenedTensor

_OF_WEIGHTS = {functional.linear, torch.addmm, torch._grouped_mm}
_PRODUCTS = {*_OF_WEIGHTS, functional.scaled_dot_product_attention, torch.matmul, Tensor.matmul, torch.bmm}
_NARROW = (torch.bfloat16, torch.float16)


class Float32Accumulation(TorchFunctionMode):
    """Sums a product of 16-bit operands in float32 and rounds the result once, as 16-bit hardware does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not args or args[0].dtype not in _NARROW or args[0].device.type != "cpu":
            return func(*args, **kwargs)
        if func in _OF_WEIGHTS and IN_ONEDNN.get(args[0].dtype):
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{name: _widened(each) for name, each in kwargs.items()}).to(args[0].dtype)


def _widened(value: Any) -> Any:
    if isinstance(value, WidenedTensor):
        return value.as_float32()
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value
