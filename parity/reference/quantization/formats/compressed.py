"""compressed-tensors, which llm-compressor writes: FP8, INT8, packed integers, NVFP4 and the MX types."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from parity.errors import BadInput, brief
from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.formats.folder import QuantizedFolder, StoredWeight
from parity.reference.quantization.formats.schemes import FLOAT_ERRORS, decompress, type_name


class CompressedTensorsWeights(QuantizedFolder):
    methods = ("compressed-tensors", "compressed_tensors")
    title = "compressed-tensors"
    calibrated = rescaled = True  # the settings do not say whether GPTQ, AWQ or SmoothQuant chose the values

    @cached_property
    def config(self) -> Any:
        from compressed_tensors.compressors import BaseCompressor
        from compressed_tensors.compressors.format import infer_module_format
        from compressed_tensors.quantization import QuantizationConfig

        settings = copy.deepcopy(self.settings)
        if settings.get("transform_config"):
            raise BadInput("the checkpoint's transform_config rotates its weights, which parity cannot undo.")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise BadInput(f"the checkpoint is stored as '{sparsity}', which parity cannot read.")
        try:
            for group in settings["config_groups"].values():
                if isinstance(group, dict) and group.get("weights"):
                    group["weights"]["actorder"] = None  # the library no longer reads `weight_g_idx`; `_reordered` does
            config = QuantizationConfig.model_validate(settings)
            for scheme in config.config_groups.values():
                stated = scheme.format or (None if config.format == "mixed-precision" else config.format)
                stated = stated or infer_module_format(torch.nn.Linear, scheme)
                scheme.format = getattr(stated, "value", stated)
                BaseCompressor.get_value_from_registry(scheme.format)
        except (ValueError, KeyError, AttributeError) as error:
            raise BadInput(f"compressed-tensors cannot read the quantization_config ({brief(error)}).") from None
        return config

    def weight_at(self, key: str) -> StoredWeight | None:
        from compressed_tensors.compressors import BaseCompressor

        module, _, role = key.rpartition(".")
        if role not in ("weight", "weight_packed") or not (scheme := self._scheme_of(module)):
            return None
        kind = type_name(scheme.weights)
        if kind not in FLOAT_ERRORS and not kind.startswith("int"):
            raise BadInput(f"{module} is quantized to {kind} as '{scheme.format}', which parity cannot read.")
        roles = list(BaseCompressor.get_value_from_registry(scheme.format).compression_param_names(scheme))
        if role not in roles:
            return None
        if (inputs := scheme.input_activations) and not inputs.dynamic:
            roles += ["input_scale"] if inputs.symmetric else ["input_scale", "input_zero_point"]
        if inputs and inputs.strategy == "tensor_group":
            roles.append("input_global_scale")
        optional = ["weight_g_idx", "weight_zero_point", "input_zero_point"]
        optional += ["output_scale", "output_zero_point"] if scheme.output_activations else []
        parts, others = ({role: f"{module}.{role}" for role in each} for each in (roles, optional))
        return StoredWeight(f"{module}.weight", kind, parts, partial(_reordered, scheme), others)

    def _scheme_of(self, module: str) -> Any:
        """Return a module's scheme. A target that names it wins over a pattern, and a pattern over its class."""
        from compressed_tensors.utils.match import match_name

        if any(match_name(module, each) for each in self.config.ignore or []):
            return None
        groups = self.config.config_groups.values()
        schemes = {target: scheme for scheme in groups if scheme.weights for target in scheme.targets}
        matches = [module, *(target for target in schemes if match_name(module, target))]
        matches.append("Embedding" if "embed_tokens" in module else "Linear")
        return next((schemes[target] for target in matches if target in schemes), None)


def _reordered(scheme: Any, weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
    """Dequantize a weight whose columns may be assigned to their groups by `weight_g_idx`."""
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32

    groups = parts.get("weight_g_idx")
    if groups is None or (groups < 0).all():
        return decompress(scheme, weight, parts)
    order, bits = groups.argsort(stable=True), scheme.weights.num_bits
    if "weight_packed" in parts:
        unpacked = unpack_from_int32(parts["weight_packed"], bits, parts["weight_shape"])
        parts = parts | {"weight_packed": pack_to_int32(unpacked[:, order], bits)}
    else:
        parts = parts | {"weight": parts["weight"][:, order]}
    tensor = decompress(scheme, weight, parts)
    return replace(tensor, values=tensor.values[:, order.argsort()])
