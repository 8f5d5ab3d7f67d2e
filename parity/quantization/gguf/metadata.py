"""Comparing a GGUF file's constants and tokenizer with the pin's."""

from typing import Any

import torch

from parity.quantization.checkpoint import Checkpoint
from parity.quantization.constants import (
    constant_differences,
    merge_differences,
    merges_of,
    read_tokenizer,
    tokens_of,
    vocabulary_differences,
)
from parity.quantization.gguf.file import GgufFile
from parity.schema.codec import parse_json
from parity.schema.judgement import Problem

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Tensors that the converter works out from the constants."""
_DEFAULT_THETA = 10_000.0
_OPTIONAL = {
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    "attention.sliding_window": ("sliding_window",),
    "attention.scale": ("attention_multiplier",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_experts", "num_local_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling", "logit_scale"),
    "use_parallel_residual": ("use_parallel_residual",),
}
"""Keys that only some architectures have, each with the names that a `config.json` may give it."""


def metadata_differences(file: GgufFile, original: Checkpoint) -> list[Problem]:
    config = original.config.get_text_config()
    heads = config.num_attention_heads
    pairs = {
        "num_hidden_layers": (file.constant("block_count"), config.num_hidden_layers),
        "hidden_size": (file.constant("embedding_length"), config.hidden_size),
        "num_attention_heads": (own_heads := _single(file.constant("attention.head_count")), heads),
        "num_key_value_heads": (
            _single(file.constant("attention.head_count_kv", own_heads)),
            getattr(config, "num_key_value_heads", None) or heads,
        ),
    }
    for key, names in _OPTIONAL.items():
        name = next((name for name in names if getattr(config, name, None) is not None), None)
        if name and (found := file.constant(key)) is not None:
            pairs[name] = (found, getattr(config, name))
    return constant_differences(pairs | _rope(file, config)) + _rope_factors(file, config) + _tokenizer(file, original)


def _single(value: Any) -> Any:
    """A file may repeat a constant for each layer."""
    return value[0] if isinstance(value, list) and len(set(value)) == 1 else value


def _rope_parameters(config: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention") or parameters)


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _rope(file: GgufFile, config: Any) -> dict[str, tuple[Any, Any]]:
    """Return RoPE's constants. Where the file has none, llama.cpp's default counts."""
    if "rope_theta" not in (rope := _rope_parameters(config)):
        return {}
    size, kind = _head_size(config), rope.get("rope_type")
    pairs = {
        "rope_theta": (file.constant("rope.freq_base", _DEFAULT_THETA), rope["rope_theta"]),
        "the number of rotary dimensions": (
            file.constant("rope.dimension_count", size),
            int(size * rope.get("partial_rotary_factor", 1)),
        ),
    }
    if local := config.rope_parameters.get("sliding_attention"):
        default = _DEFAULT_THETA if file.architecture == "gemma3" else pairs["rope_theta"][0]
        pairs["the sliding layers' rope_theta"] = (file.constant("rope.freq_base_swa", default), local["rope_theta"])
    own_kind = file.constant("rope.scaling.type", "linear")
    own_factor = file.constant("rope.scaling.factor") or file.constant("rope.scale_linear") or 1.0
    own = (own_kind, own_factor) if own_kind in ("linear", "yarn") and own_factor != 1 else (None, 1.0)
    pinned = (kind, rope["factor"]) if kind in ("linear", "yarn") and rope["factor"] != 1 else (None, 1.0)
    pairs |= {"rope_scaling's factor": (own[1], pinned[1]), "rope_scaling's type": (own[0], pinned[0])}
    if own[0] == pinned[0] == "yarn":
        pairs["rope_scaling's original context"] = (
            file.constant("rope.scaling.original_context_length", file.constant("context_length")),
            rope.get("original_max_position_embeddings", config.max_position_embeddings),
        )
    return pairs


def _rope_factors(file: GgufFile, config: Any) -> list[Problem]:
    """Compare the tensors that divide each of RoPE's frequencies with those that follow from the pin."""
    rope, expected = _rope_parameters(config), {}
    if rope.get("rope_type") == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        expected[ROPE_TENSORS[0]] = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    elif rope.get("rope_type") == "longrope":
        expected = {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    for name in sorted(expected.keys() | (file.tensors.keys() & ROPE_TENSORS)):
        if name not in file.tensors:
            return [Problem("rope-scaling", f"{name} is missing, so the pin's RoPE scaling is not applied")]
        found = file.read(name)
        wanted = expected.get(name, torch.ones_like(found)).float()
        if found.shape != wanted.shape or not torch.allclose(found, wanted, rtol=1e-3):
            return [Problem("rope-scaling", f"{name} does not follow from the pin's RoPE scaling")]
    return []


def _tokenizer(file: GgufFile, original: Checkpoint) -> list[Problem]:
    if not (pinned := read_tokenizer(original)):
        return []
    # The converter writes the mark of a space in an added token as a space.
    found, expected = (
        {number: token.replace("▁", " ") for number, token in tokens}
        for tokens in (enumerate(file.value("tokenizer.ggml.tokens", [])), tokens_of(pinned).items())
    )
    size = original.config.get_text_config().vocab_size
    problems = vocabulary_differences(found, {number: token for number, token in expected.items() if number < size})
    if file.value("tokenizer.ggml.model") == "gpt2":
        problems += merge_differences(file.value("tokenizer.ggml.merges", []), merges_of(pinned))
    end, ends = file.value("tokenizer.ggml.eos_token_id"), _end_tokens(original, tokens_of(pinned))
    if ends and end not in (None, *ends):
        problems.append(Problem("stopping", f"the end token is {end} in the quantized model, and {ends} in the pin"))
    return problems


def _end_tokens(original: Checkpoint, tokens: dict[int, str]) -> list[int]:
    """Return every ID that one of the pin's files calls an end token."""
    named = [getattr(original.config.get_text_config(), "eos_token_id", None)]
    for path in (original.folder / name for name in ("generation_config.json", "tokenizer_config.json")):
        settings = parse_json(path.read_bytes(), str(path)) if path.exists() else {}
        text = token["content"] if isinstance(token := settings.get("eos_token"), dict) else token
        named += [settings.get("eos_token_id"), *(number for number, each in tokens.items() if each == text)]
    return sorted({end for each in named for end in (each if isinstance(each, list) else [each]) if end is not None})
