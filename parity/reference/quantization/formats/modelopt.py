"""NVIDIA ModelOpt's FP8 and NVFP4."""

from dataclasses import replace
from functools import partial

from torch import Tensor

from parity.errors import BadInput
from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.formats.folder import QuantizedFolder, StoredWeight
from parity.reference.quantization.formats.fp8 import fp8_scheme, sibling
from parity.reference.quantization.formats.schemes import decompress

_FP8_STRATEGIES = {"FP8": "tensor", "FP8_PER_CHANNEL_PER_TOKEN": "channel", "FP8_PB_WO": "block"}
_NVFP4_PRESETS = {"NVFP4": "NVFP4", "W4A16_NVFP4": "NVFP4A16"}


class ModelOptWeights(QuantizedFolder):
    methods = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mixed")
    title = "ModelOpt"

    def weight_at(self, key: str) -> StoredWeight | None:
        if "scale" in key.rpartition(".")[2]:
            return None
        algorithm = self._algorithm_of(key)
        parts = {"weight_scale": sibling(key, "weight_scale")}
        inputs = {"input_scale": sibling(key, "input_scale")}
        parts |= inputs if algorithm in ("FP8", "NVFP4") else {}
        if (strategy := _FP8_STRATEGIES.get(algorithm)) and self.dtypes[key] == "F8_E4M3":
            scheme = fp8_scheme(strategy, [128, 128] if strategy == "block" else None)
            return StoredWeight(key, "fp8", parts | {"weight": key}, partial(decompress, scheme), inputs)
        if algorithm in _NVFP4_PRESETS and self.dtypes[key] == "U8":
            parts |= {"weight_packed": key, "weight_scale_2": sibling(key, "weight_scale_2")}
            return StoredWeight(key, "nvfp4", parts, partial(_dequantize_nvfp4, _NVFP4_PRESETS[algorithm]), inputs)
        if algorithm not in _FP8_STRATEGIES | _NVFP4_PRESETS:
            known = ", ".join(_FP8_STRATEGIES | _NVFP4_PRESETS)
            raise BadInput(f"{key} is quantized with ModelOpt's '{algorithm}'. parity reads only {known}.")
        return None

    def _algorithm_of(self, key: str) -> str:
        algorithm = self.settings.get("quant_algo")
        if algorithm == "MIXED_PRECISION":
            layers = self.settings.get("quantized_layers") or {}
            owners = [name for name in layers if key.startswith(f"{name}.")]
            algorithm = layers[max(owners, key=len)].get("quant_algo") if owners else algorithm
        return str(algorithm).upper()


def _dequantize_nvfp4(preset: str, weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
    from compressed_tensors.quantization import preset_name_to_scheme

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.format = "nvfp4-pack-quantized"
    if parts["weight_packed"].ndim != 2:
        raise ValueError("parity cannot read ModelOpt's NVFP4 for fused experts")
    # A block's scale times a 4-bit value is exact in the library's bfloat16, so the tensor's scale comes afterwards.
    tensor = decompress(scheme, weight, {role: parts[role] for role in ("weight_packed", "weight_scale")})
    return replace(tensor, values=tensor.values * parts["weight_scale_2"].float().reshape(()))
