"""Finding the format of a quantized file or folder."""

from pathlib import Path
from pkgutil import resolve_name

from parity.errors import BadInput
from parity.reference.quantization.base import QuantizedWeights
from parity.reference.quantization.formats.settings import folder_settings

FORMATS = [
    "parity.reference.quantization.gguf.weights:GgufWeights",
    "parity.reference.quantization.formats.fp8:Fp8Weights",
    "parity.reference.quantization.formats.modelopt:ModelOptWeights",
    "parity.reference.quantization.formats.compressed:CompressedTensorsWeights",
    "parity.reference.quantization.formats.packed:GptqWeights",
    "parity.reference.quantization.formats.packed:AwqWeights",
    "parity.reference.quantization.formats.packed:AutoRoundWeights",
    "parity.reference.quantization.formats.mxfp4:Mxfp4Weights",
]
"""Each format's class, as `module:Class`. The first that recognizes a path opens it."""


def open_quantized(path: Path) -> QuantizedWeights:
    for name in FORMATS:
        kind: type[QuantizedWeights] = resolve_name(name)
        if kind.recognizes(path):
            return kind(path)
    if path.is_dir() and (settings := folder_settings(path)):
        method = f"'{settings['quant_method']}'" if settings["quant_method"] else "a method that it does not name"
        raise BadInput(
            f"the checkpoint is quantized with {method}, which parity cannot read. "
            "It reads GGUF, FP8, ModelOpt, compressed-tensors, GPTQ, AWQ, AutoRound and MXFP4."
        )
    raise BadInput(f"{path} is neither a GGUF file nor a model's folder with a `quantization_config`.")
