"""Writing quantized weights out as a plain checkpoint, with every constant taken from the pin."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from parity.errors import CannotRun, brief
from parity.reference.quantization.base import QuantizedWeights, Rounding
from parity.reference.quantization.checkpoint import OTHER_MODALITY, Checkpoint
from parity.reference.quantization.formats.settings import CONFIG_KEYS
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

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for tensor in weights.tensors(original):
            storage[tensor.name] = TensorStorage(tensor.stored_as, tensor.allowed_error, tensor.round_inputs)
            yield tensor.name, tensor.values
        # The text path never reads these, but transformers cannot load the model without them.
        for name in filter(OTHER_MODALITY.search, sorted(original.files.keys() - storage.keys())):
            yield name, original.read(name)

    with step(f"dequantizing {weights.path.name}"):
        write_tensors(folder, tensors(), dtype)
    # A tied head that is stored a second time may be quantized in another way.
    write_config(original.folder, folder, dtype, untie_head=any(name.endswith(HEADS) for name in storage))
    for path in original.folder.iterdir():
        if path.suffix != ".safetensors" and not (folder / path.name).exists():
            (folder / path.name).symlink_to(path.resolve())
    return storage


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], dtype: torch.dtype) -> None:
    """Write named tensors as the shards of a checkpoint, with their index. Only one shard is held at a time."""
    shard: dict[str, Tensor] = {}
    weight_map: dict[str, str] = {}

    def write_shard() -> None:
        file = f"model-{len(weight_map):06}.safetensors"
        try:
            save_file(shard, folder / file, {"format": "pt"})
        except SafetensorError as error:
            raise CannotRun(f"cannot write the dequantized weights to {folder.parent} ({brief(error)}).") from None
        weight_map.update(dict.fromkeys(shard, file))
        shard.clear()

    for name, values in tensors:
        if sum(each.nbytes for each in shard.values()) > _SHARD_BYTES:
            write_shard()
        shard[name] = values.to(dtype, copy=True).contiguous()
    write_shard()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_config(source: Path, folder: Path, dtype: torch.dtype, *, untie_head: bool = False) -> None:
    """Copy a folder's config.json, as that of a model in `dtype` that is not quantized."""
    config = json.loads((source / "config.json").read_bytes())
    for part in filter(None, (config, config.get("text_config"))):
        for key in (*CONFIG_KEYS, "torch_dtype"):
            part.pop(key, None)
        part["dtype"] = str(dtype).removeprefix("torch.")
        if untie_head:
            part["tie_word_embeddings"] = False
    (folder / "config.json").write_text(json.dumps(config))
