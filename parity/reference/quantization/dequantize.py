"""Writing quantized weights out as a plain checkpoint, with every constant taken from the pin."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from parity.reference.quantization.base import QuantizedWeights, Rounding
from parity.reference.quantization.checkpoint import OTHER_MODALITY, Checkpoint
from parity.store.host.console import step

_SHARD_BYTES = 1 << 30
EMBEDDINGS = ("embed_tokens.weight", "embed_in.weight", "wte.weight", "word_embeddings.weight")
HEADS = ("lm_head.weight", "embed_out.weight")
"""How the names of embeddings and of output heads end."""


@dataclass(frozen=True, slots=True)
class TensorStorage:
    """How a tensor was stored. The fields are those of `DequantizedTensor`."""

    stored_as: str
    allowed_error: float
    round_inputs: Rounding | None


def write_dequantized(
    weights: QuantizedWeights, original: Checkpoint, folder: Path, dtype: torch.dtype
) -> dict[str, TensorStorage]:
    """Fill `folder` with the dequantized tensors and the original's other files. Return how each tensor was stored."""
    storage: dict[str, TensorStorage] = {}
    shard: dict[str, torch.Tensor] = {}
    weight_map: dict[str, str] = {}

    def write_shard() -> None:
        save_file(shard, folder / (name := f"model-{len(weight_map):06}.safetensors"), {"format": "pt"})
        weight_map.update(dict.fromkeys(shard, name))
        shard.clear()

    def add(name: str, values: torch.Tensor) -> None:
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            write_shard()
        shard[name] = values.to(dtype, copy=True).contiguous()

    with step(f"dequantizing {weights.path.name}"):
        for tensor in weights.tensors(original):
            storage[tensor.name] = TensorStorage(tensor.stored_as, tensor.allowed_error, tensor.round_inputs)
            add(tensor.name, tensor.values)
        # The text path never reads these, but transformers cannot load the model without them.
        for name in filter(OTHER_MODALITY.search, sorted(original.files.keys() - storage.keys())):
            add(name, original.read(name))
        write_shard()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    _write_config(original, folder, dtype, has_own_head=any(name.endswith(HEADS) for name in storage))
    for path in original.folder.iterdir():
        if path.suffix != ".safetensors" and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.resolve())
    return storage


def _write_config(original: Checkpoint, folder: Path, dtype: torch.dtype, *, has_own_head: bool) -> None:
    config = json.loads((original.folder / "config.json").read_bytes())
    for part in filter(None, (config, config.get("text_config"))):
        part.pop("torch_dtype", None)
        part["dtype"] = str(dtype).removeprefix("torch.")
        if has_own_head:  # a tied head that is stored a second time may be quantized in another way
            part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
