"""Finding the format of a quantized file or folder."""

from pathlib import Path
from pkgutil import resolve_name

from parity.errors import BadInput
from parity.quantization.base import QuantizedWeights

FORMATS = ["parity.quantization.gguf.weights:GgufWeights"]
"""Each format's class, as `module:Class`. The first that recognizes a path opens it."""


def open_quantized(path: Path) -> QuantizedWeights:
    for name in FORMATS:
        kind: type[QuantizedWeights] = resolve_name(name)
        if kind.recognizes(path):
            return kind(path)
    raise BadInput(f"{path} is neither a GGUF file nor a model's folder with a `quantization_config`.")
