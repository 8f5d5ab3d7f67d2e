"""GPTQ and AWQ, which pack integers into 32-bit words beside a scale and a zero point for each group of inputs."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from parity.errors import BadInput
from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.formats.folder import QuantizedFolder, StoredWeight
from parity.reference.quantization.formats.schemes import integer_error


class PackedWeights(QuantizedFolder):
    """A folder with `qweight`, `qzeros` and `scales` for each layer, in one of `layouts`."""

    calibrated = True
    layouts: dict[str, str]
    """The packing (`gptq`, `gptq_v2` or `awq`), by the name that the settings give it."""
    layout_keys: tuple[str, ...]

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        stated = next(filter(None, map(self.settings.get, self.layout_keys)), next(iter(self.layouts)))
        if (stated := str(stated).lower()) not in self.layouts:
            raise BadInput(f"the {self.title} checkpoint is packed as '{stated}', which parity cannot read.")
        if rotation := self.settings.get("rotation"):
            raise BadInput(f"the checkpoint's weights are rotated ('{rotation}'), which parity cannot undo.")
        self.layout = self.layouts[stated]

    def weight_at(self, key: str) -> StoredWeight | None:
        module, _, role = key.rpartition(".")
        if role != "qweight":
            return None
        roles = ["qweight", "qzeros", "scales", *(["g_idx"] if self.settings.get("desc_act") else [])]
        parts = {role: f"{module}.{role}" for role in roles}
        bits = self._bits_of(parts)
        dequantize = partial(self._dequantize, bits)
        return StoredWeight(f"{module}.weight", f"int{bits}", parts, dequantize, {"g_idx": f"{module}.g_idx"})

    @property
    def _varies_by_layer(self) -> bool:
        return bool(self.settings.get("dynamic") or self.settings.get("extra_config"))

    def _bits_of(self, parts: dict[str, str]) -> int:
        if self._varies_by_layer and self.dtypes.keys() >= {parts["qzeros"], parts["scales"]}:
            return 32 * self.checkpoint.shape(parts["qzeros"])[-1] // self.checkpoint.shape(parts["scales"])[-1]
        bits: Any = self.settings.get("bits", self.settings.get("w_bit"))
        if bits not in ((4,) if self.layout == "awq" else range(2, 9)):
            raise BadInput(f"the {self.title} checkpoint has bits = {bits}, which parity cannot read.")
        return int(bits)

    def _dequantize(self, bits: int, weight: StoredWeight, parts: dict[str, Tensor]) -> DequantizedTensor:
        scales = parts["scales"].float()
        unpack = _unpack_awq if self.layout == "awq" else partial(_unpack_gptq, self.layout == "gptq")
        values, zeros = unpack(parts["qweight"], parts["qzeros"], bits)
        inputs = len(values)
        size = self.settings.get("group_size", self.settings.get("q_group_size", -1))
        size = -(-inputs // len(scales)) if self._varies_by_layer else size if size > 0 else inputs
        if not scales.shape == zeros.shape == (-(-inputs // size), values.shape[1]):
            raise ValueError(f"the settings call for {bits} bits in groups of {size}")
        groups = parts.get("g_idx", torch.arange(inputs) // size).long()
        dequantized = ((values.float() - zeros[groups]) * scales[groups]).T
        return DequantizedTensor(weight.name, dequantized, weight.stored_as, integer_error(bits, scales, dequantized))


class GptqWeights(PackedWeights):
    methods = ("gptq",)
    title = "GPTQ"
    layouts = {"gptq": "gptq", "gptq_v2": "gptq_v2"}
    layout_keys = ("checkpoint_format", "format")


class AwqWeights(PackedWeights):
    methods = ("awq",)
    title = "AWQ"
    rescaled = True
    layouts = {"gemm": "awq"}
    layout_keys = ("version", "checkpoint_format", "format")


class AutoRoundWeights(PackedWeights):
    methods = ("auto-round",)
    title = "AutoRound"
    layouts = {
        "auto_round:auto_gptq": "gptq",
        "auto_round:auto_awq": "awq",
        "auto_round:gptqmodel": "gptq_v2",
        "auto_round": "gptq_v2",
    }
    layout_keys = ("packing_format", "backend")


def _unpack_gptq(is_version_1: bool, qweight: Tensor, qzeros: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Return the values and the zero points, with a column for each output. Version 1 stores each zero point less 1."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    shape = (len(qweight) * 32 // bits, qweight.shape[1])
    values, zeros = (
        unpack_from_int32(packed, bits, shape, packed_dim=axis).short() + 2 ** (bits - 1)
        for axis, packed in enumerate((qweight, qzeros))
    )
    return values, (zeros + int(is_version_1)) % 2**bits


def _unpack_awq(qweight: Tensor, qzeros: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    from compressed_tensors.entrypoints.convert import AutoAWQConverter

    values, zeros = AutoAWQConverter.reverse_awq_order(*AutoAWQConverter.unpack_awq(qweight, qzeros, bits), bits)
    return values & (2**bits - 1), zeros & (2**bits - 1)
