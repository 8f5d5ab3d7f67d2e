"""Loading a checkpoint that is itself quantized, by dequantizing it first. transformers would skip unknown scales."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.errors import CannotRun, brief
from parity.reference.hf.loading import ModelFolder, opened
from parity.reference.quantization.formats.settings import CONFIG_KEYS, SETTINGS_FILES, quantization_settings
from parity.store.host.console import step
from parity.store.host.scratch import large_scratch
from parity.store.workspace.pins import Weights

if TYPE_CHECKING:
    from parity.reference.quantization.base import DequantizedTensor

_INDEX = "model.safetensors.index.json"


@contextmanager
def plain_weights(weights: Weights, trust_remote_code: bool = False) -> Iterator[Weights]:
    """Yield files that hold the model in floating point: its own, or else temporary ones with its exact values."""
    if not quantization_settings(weights.paths):
        yield weights
        return
    with large_scratch() as scratch:
        with opened(weights, trust_remote_code) as source, step("dequantizing the checkpoint"):
            _dequantize(source, scratch)
        written = {path.name: path for path in scratch.iterdir()}
        kept = {name: path for name, path in weights.paths.items() if not name.endswith(".safetensors")}
        yield Weights({name: kept[name] for name in kept.keys() - SETTINGS_FILES} | written, weights.hashes)


def _dequantize(source: ModelFolder, folder: Path) -> None:
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    from parity.reference.quantization.formats.folder import QuantizedFolder
    from parity.reference.quantization.registry import open_quantized

    quantized = open_quantized(source.folder)
    assert isinstance(quantized, QuantizedFolder)
    dtype = "bfloat16" if quantized.is_exact_in_bfloat16 else "float32"
    config = json.loads((source.folder / "config.json").read_bytes())
    for part in filter(None, (config, config.get("text_config"))):
        for key in (*CONFIG_KEYS, "torch_dtype"):
            part.pop(key, None)
        part["dtype"] = dtype
    (folder / "config.json").write_text(json.dumps(config))

    weight_map: dict[str, str] = {}
    tensors = _without_spare_biases(quantized.tensors(None), source)
    for number, (_, layer) in enumerate(groupby(tensors, key=lambda tensor: re.findall(r"\.\d+\.", tensor.name)[:1])):
        shard = {tensor.name: tensor.values.to(getattr(torch, dtype), copy=True).contiguous() for tensor in layer}
        name = f"model-{number:05}.safetensors"
        try:
            save_file(shard, folder / name, {"format": "pt"})
        except SafetensorError as error:
            raise CannotRun(f"cannot write the dequantized weights to {folder.parent} ({brief(error)}).") from None
        weight_map |= dict.fromkeys(shard, name)
    (folder / _INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _without_spare_biases(tensors: Iterable["DequantizedTensor"], model: ModelFolder) -> Iterator["DequantizedTensor"]:
    """Leave out the biases of zeros that AutoGPTQ saves for layers that have none."""
    modules: dict[str, Any] = {}
    for tensor in tensors:
        if tensor.name.endswith(".bias") and not tensor.values.any():
            modules = modules or dict(model.skeleton("float32").named_modules())
            if getattr(modules.get(tensor.name.removesuffix(".bias")), "bias", True) is None:
                continue
        yield tensor
