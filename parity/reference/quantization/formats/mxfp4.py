"""MXFP4 as gpt-oss stores its fused experts: blocks of 32 four-bit values, each with a power of two as its scale."""

import torch
from torch import Tensor

from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.formats.folder import QuantizedFolder, StoredWeight
from parity.reference.quantization.formats.schemes import FLOAT_ERRORS


class Mxfp4Weights(QuantizedFolder):
    methods = ("mxfp4",)
    title = "MXFP4"
    library = "transformers"
    fits_bfloat16 = True

    def weight_at(self, key: str) -> StoredWeight | None:
        if (name := key.removesuffix("_blocks")) == key:
            return None
        return StoredWeight(name, "mxfp4", {"blocks": key, "scales": f"{name}_scales"}, _dequantize)


def _dequantize(weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    values = convert_moe_packed_tensors(parts["blocks"], parts["scales"], dtype=torch.float32)
    return DequantizedTensor(weight.name, values, weight.stored_as, FLOAT_ERRORS["mxfp4"])
