"""Products in another dtype than the weights are stored in: converting a part at a time, and summing in float32."""

import os
import platform
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

aten = torch.ops.aten
_VIEWS = {aten.t, aten.transpose, aten.permute, aten.select, aten.slice, aten.detach, aten.alias}
_CPU_PART, _GPU_PART = 2**20, 2**26
"""How many values are converted at once. On a CPU they then stay in its cache until they are multiplied."""
_ON_X86 = torch.backends.mkldnn.is_available() and platform.machine() in ("x86_64", "AMD64")
IN_ONEDNN = {
    torch.float32: _ON_X86,
    torch.bfloat16: _ON_X86 and torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
}
"""Whether oneDNN multiplies a dtype quickly on this CPU. torch would use MKL, which has half that speed on AMD's."""
_LARGE, _ROWS = 2**16, 16
_OF_WEIGHTS = {functional.linear, torch.addmm, torch._grouped_mm}
_ALL_PRODUCTS = {*_OF_WEIGHTS, functional.scaled_dot_product_attention, torch.matmul, Tensor.matmul, torch.bmm}
_NARROW = (torch.bfloat16, torch.float16)
_KEPT_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": 64, "LRU_CACHE_CAPACITY": 16}
"""Each shape of a product gets a kernel of up to a megabyte, and oneDNN and torch would each keep 1,024 of them."""

# Both read their limit at the first product. `putenv` leaves `os.environ` alone, from which servers get theirs.
for _name in _KEPT_KERNELS.keys() - os.environ.keys():
    os.putenv(_name, str(_KEPT_KERNELS[_name]))


class WidenedTensor(Tensor):
    """Acts as `stored` would after conversion to this tensor's dtype and device, without holding that copy.

    Autograd saves this tensor and not its conversion, so a backward pass needs no second copy either.
    """

    stored: Tensor
    rounding: torch.dtype
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, stored: Tensor, dtype: torch.dtype, device: torch.device, rounding: torch.dtype | None = None
    ) -> "WidenedTensor":
        tensor: WidenedTensor = Tensor._make_wrapper_subclass(
            cls, stored.shape, stored.stride(), dtype=dtype, device=device
        )
        tensor.stored, tensor.rounding = stored, rounding or dtype
        return tensor

    def as_float32(self) -> "WidenedTensor":
        """Return the same values in float32, still without converting them."""
        return WidenedTensor(self.stored, torch.float32, self.device, self.rounding)

    def converted(self, part: Tensor | None = None) -> Tensor:
        """Return a part of `stored`, or all of it, as an ordinary tensor."""
        return (self.stored if part is None else part).to(self.device).to(self.rounding).to(self.dtype)

    def slices(self, axis: int) -> list[slice]:
        """Cut an axis into parts that are small enough to convert at once."""
        length, values = self.shape[axis], _CPU_PART if self.is_cpu else _GPU_PART
        if self.stored.device == self.device and self.stored.dtype == self.rounding == self.dtype:
            values = self.numel()
        step = max(values * length // max(self.numel(), 1), 1)
        step -= step % 64 if 64 < step < length else 0
        return [slice(start, start + step) for start in range(0, length, step)]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, first = kwargs or {}, args[0]
        if func.is_view:
            # torch refuses an inference tensor as the view of an ordinary one.
            with torch.inference_mode(False):
                if func.overloadpacket not in _VIEWS:
                    return _on_converted(func, args, kwargs)
                return cls(func(first.stored, *args[1:], **kwargs), first.dtype, first.device, first.rounding)
        if isinstance(first, cls):
            if func._schema.is_mutable:
                raise RuntimeError(f"{func} would change a weight of the reference in place")
            if func in (aten.embedding.default, aten.index.Tensor):
                indices = tree_map_only(Tensor, lambda each: each.to(first.stored.device), args[1:])
                return first.converted(func(first.stored, *indices, **kwargs))
        elif (product := _PRODUCTS.get(func._schema.name)) and isinstance(args[1], cls) and "out" not in kwargs:
            return product(func, *args, **kwargs)
        return _on_converted(func, args, kwargs)


def _on_converted(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(WidenedTensor, lambda each: each.converted(), (args, kwargs))
    return func(*args, **kwargs)


def _product(states: Tensor, weight: WidenedTensor, stored: Tensor) -> Tensor:
    """Multiply rows of states by `stored`, which is a part of the weight as [inputs, outputs]."""
    if not (weight.is_cpu and stored.numel() >= _LARGE and IN_ONEDNN.get(weight.dtype)):
        return torch.mm(states, weight.converted(stored))
    # oneDNN compiles and keeps a kernel for each shape, so the number of rows is rounded up.
    padded = torch.nn.functional.pad(states, (0, 0, 0, -len(states) % _ROWS if len(states) > _ROWS else 0))
    result: Tensor = torch.ops.mkldnn._linear_pointwise(padded, weight.converted(stored.T), None, "none", [], "")
    return result[: len(states)]


def _by_columns(states: Tensor, weight: WidenedTensor, stored: Tensor) -> Tensor:
    """Multiply by `stored`, which is the weight as [inputs, outputs]."""
    rows, parts = states.reshape(-1, states.shape[-1]), weight.slices(1 if stored is weight.stored else 0)
    if len(parts) == 1:
        return _product(rows, weight, stored).view(*states.shape[:-1], stored.shape[1])
    result = rows.new_empty(len(rows), stored.shape[1])
    for part in parts:
        result[:, part] = _product(rows, weight, stored[:, part])
    return result.view(*states.shape[:-1], stored.shape[1])


def _mm(func: Any, states: Tensor, weight: WidenedTensor) -> Any:
    return _by_columns(states, weight, weight.stored)


def _linear(func: Any, states: Tensor, weight: WidenedTensor, bias: Tensor | None = None) -> Any:
    if weight.ndim != 2 or bias is not None:
        return func(states, weight.converted(), bias)
    return _by_columns(states, weight, weight.stored.T)


def _by_experts(states: Tensor, weight: WidenedTensor, ends: list[int]) -> Tensor:
    result = states.new_zeros(len(states), weight.shape[2])
    for expert, (start, end) in enumerate(pairwise([0, *ends])):
        if end > start:
            result[start:end] = _product(states[start:end], weight, weight.stored[expert])
    return result


def _grouped_mm(func: Any, states: Tensor, weight: WidenedTensor, offs: Tensor, *rest: Any, **named: Any) -> Any:
    """Multiply each expert's tokens by its weight. Experts without a token are not converted at all.

    A GPU would launch a float32 product for each expert. Here, those with about as many tokens share a padded one.
    """
    parts = weight.slices(0)
    if len(parts) == 1:
        return func(states, weight.converted(), offs, *rest, **named)
    if weight.is_cpu:
        return _by_experts(states, weight, offs.tolist())
    ends = offs.long()
    counts, experts = ends.diff(prepend=ends.new_zeros(1)).sort(descending=True)
    sizes, result = counts.tolist(), states.new_zeros(len(states) + 1, weight.shape[2])
    active = sum(map(bool, sizes))
    steps = torch.arange(sizes[0], device=states.device)
    # The padding reads a row of zeros, and is written to a last row that is dropped.
    rows = ((ends[experts] - counts)[:, None] + steps).where(steps < counts[:, None], len(states))[:active]
    states, experts = torch.nn.functional.pad(states, (0, 0, 0, 1)), experts[:active].to(weight.stored.device)
    for part in (part for part in parts if part.start < active):
        own = rows[part, : sizes[part.start]]
        result[own] = torch.bmm(states[own], weight.converted(weight.stored[experts[part]]))
    return result[:-1]


_PRODUCTS: dict[str, Callable[..., Any]] = {
    "aten::mm": _mm,
    "aten::linear": _linear,
    "aten::_grouped_mm": _grouped_mm,
    "transformers::grouped_mm_fallback": _grouped_mm,
}


class Float32Accumulation(TorchFunctionMode):
    """Sums a product of 16-bit operands in float32 and rounds the result once, as 16-bit hardware does."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _ALL_PRODUCTS or not args or args[0].dtype not in _NARROW or args[0].device.type != "cpu":
            return func(*args, **kwargs)
        if func in _OF_WEIGHTS and IN_ONEDNN.get(args[0].dtype):
            return func(*args, **kwargs)
        return func(*map(_widened, args), **{name: _widened(each) for name, each in kwargs.items()}).to(args[0].dtype)


def _widened(value: Any) -> Any:
    if isinstance(value, WidenedTensor):
        return value.as_float32()
    return value.float() if isinstance(value, Tensor) and value.dtype in _NARROW else value
