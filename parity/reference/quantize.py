"""Rounding a weight as a quantized format would, while keeping it in float32."""

import torch
from torch import Tensor


def to_integers(bits: int, weight: Tensor, block: int | None = 32) -> Tensor:
    """Round a weight to symmetric integers and back, with a scale for each block of inputs or for each row."""
    groups = weight.reshape(-1, block if block and weight.shape[1] % block == 0 else weight.shape[1])
    scales = groups.abs().amax(1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return torch.round(groups / scales).mul_(scales).reshape(weight.shape)


def to_float8(weight: Tensor) -> Tensor:
    """Round a weight to float8 E4M3 and back, with one scale for the whole weight."""
    scale = weight.abs().max().clamp(min=1e-30) / torch.finfo(torch.float8_e4m3fn).max
    return (weight / scale).to(torch.float8_e4m3fn).float() * scale


def to_eleven_bits(values: Tensor) -> Tensor:
    """Round to the precision of float16 and of TF32, at any magnitude."""
    fraction, exponent = torch.frexp(values.float())
    return torch.ldexp(fraction.half().float(), exponent)
