"""Rounding weights, activations and KV caches as engines do, while keeping them in float32."""

from functools import partial

import torch
from torch import Tensor

from parity.reference.quantization.base import Rounding
from parity.store.records.quantization import CacheType

_FLOAT8 = {"fp8": torch.float8_e4m3fn, "fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_BLOCK = 32


def to_integers(bits: int, values: Tensor, block: int | None = _BLOCK) -> Tensor:
    """Round to symmetric integers and back, with a scale for each block along the last axis or else for each row."""
    blocks = _blocks(block or values.shape[-1], values)
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.round(blocks / scales).mul_(scales).reshape(values.shape)


def to_dtype(dtype: torch.dtype, values: Tensor) -> Tensor:
    """Round to a narrower floating-point type, without a scale. Values beyond its range become its largest."""
    largest = torch.finfo(dtype).max
    return values.clamp(-largest, largest).to(dtype).to(values.dtype)


def cache_rounding(kind: CacheType) -> Rounding:
    """Return how a KV cache of this type rounds keys and values, whose last axis is one head's."""
    if kind in _FLOAT8:
        return partial(to_dtype, _FLOAT8[kind])
    if kind == "q8_0":
        return partial(to_integers, 8)
    # IQ4_NL spaces its 16 levels unevenly, and loses slightly less than Q4_0 does.
    return partial(_to_range if kind.endswith("_1") else _to_signed, 5 if kind.startswith("q5") else 4)


def _to_signed(bits: int, values: Tensor) -> Tensor:
    """Round as Q4_0 and Q5_0 do: each block's value of the largest magnitude becomes the lowest integer."""
    blocks, half = _blocks(_BLOCK, values), 2 ** (bits - 1)
    scales = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -half
    scales = torch.where(scales == 0, 1, scales)
    return (torch.round(blocks / scales).clamp(max=half - 1) * scales).reshape(values.shape)


def _to_range(bits: int, values: Tensor) -> Tensor:
    """Round as Q4_1 and Q5_1 do: to even steps from each block's least value to its greatest."""
    least, greatest = (blocks := _blocks(_BLOCK, values)).aminmax(dim=-1, keepdim=True)
    scales = (greatest - least).clamp(min=1e-30) / (2**bits - 1)
    return torch.reshape(torch.round((blocks - least) / scales) * scales + least, values.shape)


def _blocks(size: int, values: Tensor) -> Tensor:
    return torch.unflatten(values, -1, (-1, size if values.shape[-1] % size == 0 else values.shape[-1]))


def to_float8(weight: Tensor) -> Tensor:
    """Round a weight to float8 E4M3 and back, with one scale for the whole weight."""
    scale = weight.abs().max().clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def to_eleven_bits(values: Tensor) -> Tensor:
    """Round to the precision of float16 and of TF32, at any magnitude."""
    fraction, exponent = torch.frexp(values.float())
    return torch.ldexp(fraction.half().float(), exponent)
