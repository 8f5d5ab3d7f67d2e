"""Undoing what llama.cpp's converter does to a checkpoint's tensors."""

from typing import Any

import torch
from torch import Tensor

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.dequantize import EMBEDDINGS
from parity.reference.quantization.experts import FUSED, FusedLayout

_PAIRED_ROPE = {"llama", "mistral3", "granite", "granitemoe", "smollm3", "olmo", "arcee"}
"""llama.cpp rotates neighbouring values where transformers rotates a head's halves, so Q and K are reordered."""
_GATED_DELTA = {"qwen3next", "qwen35", "qwen35moe"}
_NORMS_PLUS_ONE = {"gemma", "gemma2", "gemma3", "nemotron"} | _GATED_DELTA
_OTHERS = {
    *("qwen2", "qwen2moe", "qwen3", "qwen3moe", "qwen3vl", "phi2", "phi3", "olmo2", "olmoe", "starcoder2", "stablelm"),
    *("command-r", "gptneox", "gpt2", "gpt-oss", "gemma4", "llama4", "deepseek2", "glm4moe", "lfm2", "lfm2moe"),
}
KNOWN_ARCHITECTURES = _PAIRED_ROPE | _NORMS_PLUS_ONE | _OTHERS

_GPT2_PRODUCTS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")


def restored(architecture: str, name: str, parts: list[Tensor], original: Checkpoint) -> Tensor:
    """Return the pin's tensor `name` from its parts in a GGUF file. Parts of other sizes are left to fail."""
    try:
        values = _reordered(architecture, name, _joined(name, parts, original), original.config.get_text_config())
    except RuntimeError:
        return parts[0]
    shape = original.shape(name)
    if architecture == "gemma3" and name.endswith(EMBEDDINGS) and values.shape[1:] == shape[1:]:
        # The converter cuts off the rows after the last token. A token that is lost with them shows in the tokenizer.
        return torch.cat([values, original.read(name)[len(values) :].float()])
    has_lost_an_axis = values.squeeze().shape == tuple(size for size in shape if size != 1)
    return values.reshape(shape) if has_lost_an_axis else values


def _joined(name: str, parts: list[Tensor], original: Checkpoint) -> Tensor:
    if FUSED.fullmatch(name):
        products = list(parts[0].chunk(2, dim=1)) if ".gate_up_proj" in name and len(parts) == 1 else parts
        return FusedLayout.of(original, name.rpartition(".")[0]).join(products)
    if len(parts) == 1:
        return parts[0]
    if ".kv_b_proj." in name:  # each head's keys, transposed, and its values
        return torch.cat([parts[0].mT, parts[1]], dim=1).flatten(0, 1)
    if ".in_proj_qkvz." in name:  # the checkpoint keeps each key head's Q, K, V and Z together
        config = original.config.get_text_config()
        heads, keys = config.linear_num_key_heads, config.linear_num_key_heads * config.linear_key_head_dim
        kinds = [*parts[0].tensor_split([keys, 2 * keys]), parts[1]]
        return torch.cat([torch.unflatten(each, 0, (heads, -1)) for each in kinds], dim=1).flatten(0, 1)
    return torch.cat(parts, dim=-2 if parts[0].ndim > 1 else 0)


def _reordered(architecture: str, name: str, values: Tensor, config: Any) -> Tensor:
    module = name.rpartition(".")[0].rpartition(".")[2]
    if architecture in _GATED_DELTA and ".linear_attn." in name:
        values = values if architecture == "qwen3next" else _grouped_by_key_head(module, values, config)
        return values.neg().log() if name.endswith(".A_log") else values
    if architecture in _PAIRED_ROPE and module in ("q_proj", "k_proj"):
        shared = getattr(config, "num_key_value_heads", None) if module == "k_proj" else None
        return _swapped(values, (shared or config.num_attention_heads, -1, 2), 1)
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
        return values - 1
    if architecture == "gptneox" and module == "query_key_value":
        return _swapped(values, (3, config.num_attention_heads, -1), 0)
    if architecture == "gpt2" and name.endswith(_GPT2_PRODUCTS):
        return values.T
    return values


def _grouped_by_key_head(module: str, values: Tensor, config: Any) -> Tensor:
    """In Qwen3.5's files, the value heads of a linear attention go round the key heads in turn."""
    heads = config.linear_num_key_heads
    sizes = (config.linear_num_value_heads // heads, heads, -1)
    if module == "norm":
        return values
    if module == "out_proj":
        return _swapped(values.T, sizes, 0).T
    start = 2 * heads * config.linear_key_head_dim if module in ("in_proj_qkv", "conv1d") else 0
    return torch.cat([values[:start], _swapped(values[start:], sizes, 0)])


def _swapped(values: Tensor, sizes: tuple[int, int, int], axis: int) -> Tensor:
    """Split the rows into three axes, and swap one of them with the next."""
    return torch.unflatten(values, 0, sizes).transpose(axis, axis + 1).flatten(0, 2)
