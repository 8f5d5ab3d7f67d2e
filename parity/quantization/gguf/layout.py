"""Undoing what llama.cpp's converter does to a checkpoint's names and tensors."""

import re
from typing import Any, NamedTuple

from torch import Tensor

from parity.errors import BadInput
from parity.quantization.checkpoint import Checkpoint
from parity.quantization.gguf.file import GgufFile

_PAIRED_ROPE = {"llama", "mistral3", "granite", "smollm3", "olmo", "arcee"}
"""llama.cpp rotates neighbouring values where transformers rotates a head's halves, so Q and K are reordered."""
_NORMS_PLUS_ONE = {"gemma", "gemma2", "gemma3", "nemotron"}
_UNCHANGED = {
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "phi2", "phi3"),
    *("olmo2", "olmoe", "starcoder2", "stablelm", "command-r"),
}
KNOWN_ARCHITECTURES = _PAIRED_ROPE | _NORMS_PLUS_ONE | _UNCHANGED | {"gptneox", "gpt2"}

_EXPERT = re.compile(r"(?P<stack>.+\.experts)\.(?P<number>\d+)\.(?P<rest>.+)")
_MIXTRAL = re.compile(r"model\.(layers\.\d+)\.block_sparse_moe\.experts")
_GPT2_PRODUCTS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


class TensorSource(NamedTuple):
    """Where one of the pin's tensors lies in a GGUF file."""

    name: str
    expert: int | None = None


def sources(file: GgufFile, original: Checkpoint) -> dict[str, TensorSource]:
    """Return the place in the file of each of the pin's tensors that it holds."""
    import gguf

    architectures = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
    if file.architecture not in architectures:
        raise BadInput(f"{file.path} has the architecture '{file.architecture}', which the gguf library does not know.")
    names = gguf.get_tensor_name_map(
        architectures[file.architecture], original.config.get_text_config().num_hidden_layers
    )
    found = {}
    for name in original.files:
        plain, number = name.replace("language_model.", ""), None
        if expert := _EXPERT.fullmatch(plain):
            stack = _MIXTRAL.sub(r"\1.feed_forward.experts", expert["stack"])
            plain, number = f"{stack}.{expert['rest']}", int(expert["number"])
        own = names.get_name(plain, try_suffixes=(".weight", ".bias"))
        is_mask = name.endswith((".attn.bias", ".attention.bias"))
        if own in file.tensors and not is_mask and (number or 0) < len(file.tensors[own].data):
            found[name] = TensorSource(own, number)
    return found


def restored(architecture: str, name: str, values: Tensor, config: Any) -> Tensor:
    """Return a tensor of a GGUF file in the layout that the checkpoint's tensor `name` has."""
    heads, module = config.num_attention_heads, name.rpartition(".")[0].rpartition(".")[2]
    if architecture in _PAIRED_ROPE and module in ("q_proj", "k_proj"):
        count = heads if module == "q_proj" else getattr(config, "num_key_value_heads", None) or heads
        return _swapped(values, count, len(values) // (2 * count), 2, axes=(1, 2))
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
        return values - 1
    if architecture == "gptneox" and module == "query_key_value":
        return _swapped(values, 3, heads, len(values) // (3 * heads), axes=(0, 1))
    if architecture == "gpt2" and name.endswith(_GPT2_PRODUCTS):
        return values.T
    return values[None] if module == "shared_expert_gate" and values.ndim == 1 else values


def _swapped(values: Tensor, *sizes: int, axes: tuple[int, int]) -> Tensor:
    """Split the rows into three axes, and swap two of them. A tensor of another size is left to fail its comparison."""
    if sizes[0] * sizes[1] * sizes[2] != len(values):
        return values
    return values.reshape(*sizes, *values.shape[1:]).transpose(*axes).flatten(0, 2)
