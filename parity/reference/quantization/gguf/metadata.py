"""Comparing a GGUF file's constants with the pin's."""

import copy
from typing import Any

import torch

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.constants import constant_differences
from parity.reference.quantization.gguf.file import GgufFile
from parity.reference.quantization.gguf.tokenizer import tokenizer_differences
from parity.store.records.judgement import Problem

ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
"""Tensors that the converter works out from the constants."""
_DEFAULT_THETA = 10_000.0
_EPSILONS = {
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
}
_OPTIONAL = _EPSILONS | {
    "attention.scale": ("attention_multiplier",),
    "attention.clamp_kqv": ("clip_qkv",),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_count": ("num_experts", "num_local_experts", "n_routed_experts"),
    "expert_used_count": ("num_experts_per_tok", "top_k_experts"),
    "expert_group_count": ("n_group",),
    "expert_group_used_count": ("topk_group",),
    "expert_weights_scale": ("routed_scaling_factor",),
    "expert_weights_norm": ("norm_topk_prob",),
    "embedding_scale": ("embedding_multiplier",),
    "residual_scale": ("residual_multiplier",),
    "logit_scale": ("logits_scaling", "logit_scale"),
    "use_parallel_residual": ("use_parallel_residual",),
}
"""Keys that only some architectures have, each with the names that a `config.json` may give it."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma2": {"attn_logit_softcapping": 50, "final_logit_softcapping": 30, "attention.sliding_window": 4096},
    "qwen2moe": {"expert_weights_norm": False},
    "qwen3moe": {"expert_weights_norm": True},
    "olmoe": {"expert_weights_norm": False},
    "deepseek2": {"expert_weights_norm": False},
    "glm4moe": {"expert_weights_norm": False},
}
"""What llama.cpp takes for a key that a file of this architecture lacks."""
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "olmo2": 4, "cohere2": 4, "gemma4": 6, "gpt-oss": 2}
"""The architectures in which llama.cpp applies a window. By default every layer has it but each Nth."""


def metadata_differences(file: GgufFile, original: Checkpoint) -> list[Problem]:
    config = original.config.get_text_config()
    pairs = {
        "num_hidden_layers": (file.layer_count, config.num_hidden_layers),
        "hidden_size": (file.constant("embedding_length"), config.hidden_size),
    }
    pairs |= _heads(file, config)
    pairs |= _optional(file, config) | _window(file, config) | _rope(file, config)
    return constant_differences(pairs) + _rope_factors(file, config) + tokenizer_differences(file, original)


def _heads(file: GgufFile, config: Any) -> dict[str, tuple[Any, Any]]:
    """Return the head counts. A file gives each once, or for every layer with 0 for those that do not attend."""
    layers = [_of_layer(config, number) for number in range(config.num_hidden_layers)]
    heads = [getattr(each, "num_attention_heads", None) for each in layers]
    shared = [getattr(each, "num_key_value_heads", None) or count for each, count in zip(layers, heads, strict=True)]
    if file.constant("attention.key_length_mla"):  # llama.cpp runs latent attention as one head that all share
        shared = [1] * len(layers)
    own = file.constant("attention.head_count")
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * len(layers)
    attending = [number for number, kind in enumerate(kinds) if kind not in ("conv", "linear_attention", "mamba")]

    def where_attending(counts: Any) -> Any:
        if not isinstance(counts, list):
            return counts
        counts = [count for number, count in enumerate(counts) if number in attending]
        return counts[0] if len(set(counts)) == 1 else counts

    return {
        "num_attention_heads": (where_attending(own), where_attending(heads)),
        "num_key_value_heads": (
            where_attending(file.constant("attention.head_count_kv", own)),
            where_attending(shared),
        ),
    }


def _of_layer(config: Any, number: int) -> Any:
    """Return one layer's configuration. In Gemma 4, the layers without a window have other heads than the rest."""
    if getattr(config, "is_heterogeneous", False):
        return config.per_layer_config[number]
    if not getattr(config, "global_head_dim", None) or config.layer_types[number] != "full_attention":
        return config
    layer = copy.copy(config)  # older versions of transformers leave this to the model's code
    layer.head_dim = config.global_head_dim
    if config.attention_k_eq_v:
        layer.num_key_value_heads = config.num_global_key_value_heads
    return layer


def _optional(file: GgufFile, config: Any) -> dict[str, tuple[Any, Any]]:
    """Return each constant that the pin has, with the file's value or else what llama.cpp takes in its place."""
    any_epsilon = next(filter(None, map(file.constant, _EPSILONS)), None)
    defaults = dict.fromkeys(_EPSILONS, any_epsilon) | {"attention.scale": _head_size(config) ** -0.5}
    defaults |= dict.fromkeys(("expert_weights_scale", "embedding_scale", "residual_scale", "logit_scale"), 1)
    defaults |= {"expert_group_count": 1, "expert_group_used_count": 1}
    defaults |= _DEFAULTS.get(file.architecture, {})
    pairs = {}
    for key, names in _OPTIONAL.items():
        name = next((name for name in names if getattr(config, name, None) is not None), None)
        found = file.constant(key, defaults.get(key))
        # Whether the experts' weights are normalized is often part of an architecture's code, and then has no key.
        if name and (found is not None or key != "expert_weights_norm"):
            pairs[name] = (found, getattr(config, name))
    return pairs


def _window(file: GgufFile, config: Any) -> dict[str, tuple[Any, Any]]:
    """Return the window's size, and the layers that have it. The converter writes none that llama.cpp ignores."""
    key, size = "attention.sliding_window", getattr(config, "sliding_window", None)
    found = file.constant(key, _DEFAULTS.get(file.architecture, {}).get(key)) or None
    if file.architecture not in _WINDOW_PERIODS:
        return {"sliding_window": (found, size)} if size and (found or file.architecture == "phi3") else {}
    kinds = getattr(config, "layer_types", None) or ()
    pinned = [layer for layer, kind in enumerate(kinds) if kind == "sliding_attention"]
    if pinned and found != size:
        return {"sliding_window": (found, size)}
    pattern = file.constant("attention.sliding_window_pattern", _WINDOW_PERIODS[file.architecture])
    if not isinstance(pattern, list):
        pattern = [pattern == 0 or (layer + 1) % pattern != 0 for layer in range(config.num_hidden_layers)]
    own = [layer for layer, slides in enumerate(pattern) if slides and found]
    return {"the list of layers with a sliding_window": (own, pinned)}


def _rope_parameters(config: Any) -> dict[str, Any]:
    parameters: dict[str, Any] = getattr(config, "rope_parameters", None) or {}
    return dict(parameters.get("full_attention") or parameters)


def _head_size(config: Any) -> int:
    """Return the size of a head in the last layer, which is one without a window wherever the sizes differ."""
    layer = _of_layer(config, config.num_hidden_layers - 1)
    return int(getattr(layer, "head_dim", None) or layer.hidden_size // getattr(layer, "num_attention_heads", 1))


def _rope(file: GgufFile, config: Any) -> dict[str, tuple[Any, Any]]:
    """Return RoPE's constants. Where the file has none, llama.cpp's default counts."""
    if "rope_theta" not in (rope := _rope_parameters(config)):
        return {}
    size, kind = _head_size(config), rope.get("rope_type")
    pairs = {
        "rope_theta": (file.constant("rope.freq_base", _DEFAULT_THETA), rope["rope_theta"]),
        "the number of rotary dimensions": (
            file.constant("rope.dimension_count", size),
            size if kind == "proportional" else int(size * rope.get("partial_rotary_factor", 1)),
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
        for name, default in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            own_beta = file.constant(f"rope.scaling.yarn_{name}", default)
            pairs[f"rope_scaling's {name}"] = (own_beta, rope.get(name) or default)
    return pairs


def _rope_factors(file: GgufFile, config: Any) -> list[Problem]:
    """Compare the tensors that divide each of RoPE's frequencies with those that follow from the pin."""
    rope, expected = _rope_parameters(config), {}
    if rope.get("rope_type") == "llama3":
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        scaled = ROPE_INIT_FUNCTIONS["llama3"](config)[0]
        expected[ROPE_TENSORS[0]] = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    elif rope.get("rope_type") == "proportional":
        pairs = torch.arange(_head_size(config) // 2)
        rotated = int(rope.get("partial_rotary_factor", 1) * len(pairs))
        expected[ROPE_TENSORS[0]] = torch.where(pairs < rotated, rope.get("factor", 1.0), torch.inf)
    elif rope.get("rope_type") == "longrope":
        expected = {f"rope_factors_{each}.weight": torch.tensor(rope[f"{each}_factor"]) for each in ("long", "short")}
    for name in sorted(expected.keys() | (file.tensors.keys() & ROPE_TENSORS)):
        if name not in file.tensors:
            return [Problem("rope-scaling", f"{name} is missing, so the pin's RoPE scaling is not applied")]
        found = file.read(name)
        wanted = expected.get(name, torch.ones_like(found)).float()
        if found.shape != wanted.shape or not torch.allclose(1 / found, 1 / wanted, rtol=1e-3, atol=1e-12):
            return [Problem("rope-scaling", f"{name} does not follow from the pin's RoPE scaling")]
    return []
