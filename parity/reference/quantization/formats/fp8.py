"""FP8 with a scale for each tensor, each row or each block, as AutoFP8, FBGEMM, DeepSeek and transformers write it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.formats.folder import QuantizedFolder, StoredWeight
from parity.reference.quantization.formats.schemes import decompress


class Fp8Weights(QuantizedFolder):
    methods = ("fp8", "fbgemm_fp8")
    title = "FP8"

    def weight_at(self, key: str) -> StoredWeight | None:
        if self.dtypes[key] != "F8_E4M3":
            return None
        block = self.settings.get("weight_block_size")
        # Both names hold the factor that the values are multiplied with.
        scales = [f"{key}_scale_inv", f"{key}_scale"] if block else [f"{key}_scale", f"{key}_scale_inv"]
        parts = {"weight": key, "weight_scale": self._stored_among(scales)}
        if self.settings.get("activation_scheme") == "static":
            names = ("input_scale", "activation_scale")
            parts["input_scale"] = self._stored_among([sibling(key, name) for name in names])
        return StoredWeight(key, "fp8", parts, partial(_dequantize, block), {"bound": sibling(key, "input_scale_ub")})

    def _stored_among(self, keys: list[str]) -> str:
        return next((key for key in keys if key in self.dtypes), keys[0])


def sibling(key: str, name: str) -> str:
    """Return the key of a tensor that belongs to a weight. Fused experts have no module of their own to hold it."""
    return key.removesuffix("weight") + name if key.endswith(".weight") else f"{key}_{name}"


def fp8_scheme(strategy: str, block: list[int] | None = None) -> Any:
    """Return the scheme of FP8 weights. Each token gets a scale, since FP8 loses about as much with any."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

    fp8 = partial(QuantizationArgs, num_bits=8, type="float")
    weights, inputs = fp8(strategy=strategy, block_structure=block), fp8(strategy="token", dynamic=True)
    return QuantizationScheme(targets=["Linear"], weights=weights, input_activations=inputs, format="float-quantized")


def _dequantize(block: list[int] | None, weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
    values, scale = parts["weight"], parts["weight_scale"]
    if scale.dtype == torch.uint8:  # the exponent of a power of two
        scale = scale.view(torch.float8_e8m0fnu)
    is_single = scale.numel() <= values.shape[:-2].numel()
    scheme = fp8_scheme("block" if block else "tensor" if is_single else "channel", block)
    return decompress(scheme, weight, {"weight": values, "weight_scale": scale})
