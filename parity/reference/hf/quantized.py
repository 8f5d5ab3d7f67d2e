"""Loading a checkpoint that is itself quantized, by dequantizing it first. transformers would skip unknown scales."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.reference.hf.loading import ModelFolder, opened
from parity.reference.quantization.formats.settings import SETTINGS_FILES, quantization_settings
from parity.store.host.console import step
from parity.store.host.scratch import large_scratch
from parity.store.workspace.pins import Weights

if TYPE_CHECKING:
    from parity.reference.quantization.base import DequantizedTensor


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

    from parity.reference.quantization.dequantize import write_config, write_tensors
    from parity.reference.quantization.formats.folder import QuantizedFolder
    from parity.reference.quantization.registry import open_quantized

    quantized = open_quantized(source.folder)
    assert isinstance(quantized, QuantizedFolder)
    dtype = torch.bfloat16 if quantized.is_exact_in_bfloat16 else torch.float32
    write_config(source.folder, folder, dtype)
    write_tensors(folder, _without_spare_biases(quantized.tensors(None), source), dtype)


def _without_spare_biases(tensors: Iterable["DequantizedTensor"], model: ModelFolder) -> Iterator[tuple[str, Any]]:
    """Yield names and values, without the biases of zeros that AutoGPTQ saves for layers that have none."""
    modules: dict[str, Any] = {}
    for tensor in tensors:
        if tensor.name.endswith(".bias") and not tensor.values.any():
            modules = modules or dict(model.skeleton("float32").named_modules())
            if getattr(modules.get(tensor.name.removesuffix(".bias")), "bias", True) is None:
                continue
        yield tensor.name, tensor.values
