"""Dequantizing a weight by its scheme, with the compressed-tensors library. Most formats translate to such a scheme."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.reference.quantization.base import DequantizedTensor, Rounding
from parity.reference.quantization.formats.folder import StoredWeight

FLOAT_ERRORS = {"fp8": 0.04, "mxfp8": 0.045, "mxfp6": 0.06, "nvfp4": 0.13, "mxfp4": 0.16}
"""What rounding to each floating-point type may lose. It hardly depends on the weights, unlike an integer type's."""
_STATIC_ROOM = 4.0
"""How many times coarser than the activations need a static scale may be, and still count towards the noise."""


def type_name(arguments: Any) -> str:
    """Return the usual name of the type in a scheme's `weights`, such as `int4` or `nvfp4`."""
    if arguments.type != "float":
        return f"{getattr(arguments.type, 'value', arguments.type)}{arguments.num_bits}"
    if arguments.strategy == "tensor_group":
        return f"nvfp{arguments.num_bits}"
    is_microscaled = arguments.group_size == 32 and (arguments.num_bits < 8 or arguments.scale_dtype == torch.uint8)
    return f"{'mx' if is_microscaled else ''}fp{arguments.num_bits}"


def integer_error(bits: int, scale: Tensor, values: Tensor) -> float:
    """Return what rounding to integers may lose, given the steps between them and the dequantized values.

    Rounding to a step loses the step over the root of 12. The room above that is for clipping and for 16-bit
    arithmetic. The cap keeps a file from excusing itself with steps far coarser than its type needs.
    """
    size = float(values.square().mean(dim=-1).double().mean().sqrt())
    expected = float(scale.double().square().mean().sqrt()) / math.sqrt(12) / size if size else 0.0
    cap = 0.4 if bits < 4 else 0.3 if bits < 8 else 0.1
    return min(cap, 1.25 * expected + 0.004)


def decompress(scheme: Any, weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
    """Dequantize a weight whose parts have the roles that compressed-tensors gives them."""
    # The library computes in the dtype of the scales.
    parts = {
        role: each.float() if "scale" in role and each.is_floating_point() else each for role, each in parts.items()
    }
    if parts.get("weight", parts.get("weight_packed", torch.empty(0))).ndim == 3:
        values = torch.stack([_matrix(scheme, each) for each in _experts(parts)])
    else:
        values = _matrix(scheme, parts)
    allowed = FLOAT_ERRORS.get(weight.stored_as) or integer_error(
        scheme.weights.num_bits, parts["weight_scale"], values
    )
    rounding = input_rounding(scheme.input_activations, parts.get("input_scale"))
    return DequantizedTensor(weight.name, values, weight.stored_as, allowed, rounding)


def _experts(parts: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Split the parts of fused experts. A part with one value is shared by all of them."""
    count = len(parts.get("weight", parts.get("weight_packed", torch.empty(0))))
    return [{role: each[n] if each.numel() > 1 else each for role, each in parts.items()} for n in range(count)]


def _matrix(scheme: Any, parts: dict[str, Tensor]) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor

    arguments, scale = scheme.weights, parts["weight_scale"]
    if arguments.strategy in ("tensor", "channel"):
        parts = parts | {"weight_scale": scale.reshape(-1, 1)}
    elif arguments.strategy == "block" and scale.ndim == 4:  # ModelOpt keeps an axis of one for each axis of a block
        parts = parts | {"weight_scale": scale[:, 0, :, 0]}
    values: Tensor = BaseCompressor.get_value_from_registry(scheme.format).decompress(parts, scheme)["weight"]
    # torch would broadcast scales that are too few.
    rows, columns = values.shape
    height, width = arguments.block_structure or (1, arguments.group_size or columns)
    due = [1, 1] if arguments.strategy == "tensor" else [math.ceil(rows / height), math.ceil(columns / width)]
    if list(parts["weight_scale"].shape) != due:
        raise ValueError(f"the settings call for {due[0]} by {due[1]} scales")
    return values.float()


def input_rounding(arguments: Any, static_scale: Tensor | None = None) -> Rounding | None:
    """Return how an engine rounds a layer's inputs, given a scheme's `input_activations`."""
    return partial(_round_inputs, arguments, static_scale) if arguments and arguments.num_bits < 16 else None


def _round_inputs(arguments: Any, static_scale: Tensor | None, inputs: Tensor) -> Tensor:
    """Round without clipping, so that a wrong static scale cannot raise the noise that a target is allowed."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam

    if not inputs.numel():
        return inputs
    tokens = inputs.reshape(1, -1, inputs.shape[-1])
    overall = generate_gparam(*tokens.aminmax()) if arguments.strategy == "tensor_group" else None
    scale, zero = compute_dynamic_scales_and_zp(tokens, arguments, None, overall)
    if static_scale is not None and arguments.type == "int":
        scale = static_scale.max().to(scale).clamp(scale, _STATIC_ROOM * scale)
    rounded: Tensor = fake_quantize(tokens, scale, zero, arguments, global_scale=overall)
    return rounded.reshape(inputs.shape).float()
