"""Finding each of the pin's tensors in a GGUF file, from the headers alone."""

import re
from typing import Any, NamedTuple

from parity.errors import BadInput
from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.gguf.file import GgufFile

_RESPELLED = {
    r"(language|text)_model\.": "",
    r"^model\.(layers\.\d+)\.(block_sparse_moe|feed_forward)\.experts\.(w\d)": r"\1.feed_forward.experts.\3",
    r"(\.experts\.\w+_proj|\.sinks|\.layer_scalar)$": r"\1.weight",
    r"(_proj|\.e_score_correction)_bias$": r"\1.bias",
    r"\.dt_bias$": ".dt_proj.bias",
    r"\.expert_bias$": ".expert_bias.bias",
}
"""How a checkpoint's names become those that the gguf library's table is keyed by."""
_NOT_IN_TABLE = {
    r"(block_sparse_moe\.input_linear|experts\.gate_up_proj)\.(weight|bias)": r"ffn_gate_up_exps.\2",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
}
"""The ends of names that the table lacks for some architectures, each with the tensor's name within its block."""
_PARTS = {
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
    "ffn_gate_up_shexp": ("ffn_gate_shexp", "ffn_up_shexp"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_kv_b": ("attn_k_b", "attn_v_b"),
    "ssm_in": ("attn_qkv", "attn_gate"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}
"""Tensors that a file may hold in parts where the pin holds them whole, or whole where the pin holds the parts."""
_EXPERT = re.compile(r"(?<=\.experts)\.(\d+)(?=\.)")
_IN_BLOCK = re.compile(r"(blk\.\d+\.)(\w+)(\.\w+)")


class TensorSource(NamedTuple):
    """Where one of the pin's tensors lies in a GGUF file."""

    parts: tuple[str, ...]
    expert: int | None = None
    rows: slice = slice(None)
    """Its rows, if the file has fused it with others."""


def sources(file: GgufFile, original: Checkpoint) -> dict[str, TensorSource]:
    """Return the place in the file of each tensor that the pin's text path reads, if the file holds it."""
    import gguf

    table = gguf.get_tensor_name_map(_architecture(file), original.config.get_text_config().num_hidden_layers)
    pinned = {_key_of(name, table): name for name in original.files if original.is_computed_with(name)}
    found = {}
    for (own, expert), name in pinned.items():
        parts = (own,) if own in file.tensors else _parts_of(own)
        source = TensorSource(parts, expert)
        if not (parts and file.tensors.keys() >= set(parts)):
            whole = _whole_of(own, file)
            siblings = [pinned.get((part, expert), "") for part in _parts_of(whole)]
            if not whole or not all(siblings):
                continue
            source = TensorSource((whole,), expert, _rows_of(name, siblings, original))
        if (expert or 0) < file.tensors[source.parts[0]].shape[0]:
            found[name] = source
    return found


def is_standard(file: GgufFile, name: str) -> bool:
    """Return whether llama.cpp has a weight or a bias of this name in the file's architecture."""
    import gguf

    stem, _, suffix = re.sub(r"^blk\.\d+", "blk.{bid}", name).rpartition(".")
    stems = {gguf.TENSOR_NAMES[each] for each in gguf.MODEL_TENSORS[_architecture(file)]}
    return stem in stems and suffix in ("weight", "bias")


def _architecture(file: GgufFile) -> Any:
    import gguf

    for kind, name in gguf.MODEL_ARCH_NAMES.items():
        if name == file.architecture:
            return kind
    raise BadInput(
        f"{file.path} has the architecture '{file.architecture}', which the gguf library does not know. "
        "Upgrade it with `pip install -U gguf`, or use a file from llama.cpp's own converter."
    )


def _key_of(name: str, table: Any) -> tuple[str, int | None]:
    """Return the name that the converter gives a tensor, or else its own, and the expert that it belongs to."""
    expert = _EXPERT.search(name)
    number = int(expert[1]) if expert else None
    name = _EXPERT.sub("", name)
    for pattern, replacement in _RESPELLED.items():
        name = re.sub(pattern, replacement, name)
    for ending, own in _NOT_IN_TABLE.items():
        if found := re.search(rf"\.{ending}$", name):
            layer = re.findall(r"\d+", name)[0]
            return f"blk.{layer}.{found.expand(own)}", number
    return table.get_name(name, try_suffixes=(".weight", ".bias")) or name, number


def _parts_of(name: str) -> tuple[str, ...]:
    found = _IN_BLOCK.fullmatch(name)
    return tuple(found[1] + part + found[3] for part in _PARTS.get(found[2], ())) if found else ()


def _whole_of(name: str, file: GgufFile) -> str:
    wholes = (_IN_BLOCK.sub(rf"\g<1>{whole}\g<3>", name) for whole in _PARTS)
    return next((whole for whole in wholes if whole in file.tensors and name in _parts_of(whole)), "")


def _rows_of(name: str, siblings: list[str], original: Checkpoint) -> slice:
    """Return a tensor's rows among those that it is fused with. The last has all that remain, so none is left out."""
    start = sum(original.shape(each)[0] for each in siblings[: siblings.index(name)])
    return slice(start, None if name == siblings[-1] else start + original.shape(name)[0])
