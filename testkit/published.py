"""Tiny models of today's architectures, saved as their makers publish them, which llama.cpp's converter relies on."""

import itertools
import json
import string
from pathlib import Path

from testkit.architectures import SLIDING, save_architecture

SPECIAL = ["<pad>", "<bos>", "<eos>", "[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]
"""The converter looks up the last four in GLM's tokenizer."""
_VOCABULARY = 512
_WIDE = {"hidden_size": 256, "intermediate_size": 256, "max_position_embeddings": 16384}
"""The rows fill the blocks of 256 that llama.cpp's K-quants need."""
_HEAD, _EXPERTS = {"head_dim": 64}, {"moe_intermediate_size": 256}
_WINDOW = {"sliding_window": 32}
_GATED_DELTA = _HEAD | {
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_value_heads": 8,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}
_SHARED = _EXPERTS | {"num_experts": 8, "num_experts_per_tok": 2, "shared_expert_intermediate_size": 256}
_GEMMA_4 = _HEAD | _WINDOW | {"global_head_dim": 128, "hidden_size_per_layer_input": 32}

# Each is one of `testkit.architectures`, with changes.
MODELS = {
    "llama3": ("llama3", _HEAD),
    "qwen3-moe": ("qwen3-moe", _HEAD | _EXPERTS),
    "granite-moe": (
        "mistral",
        {"model_type": "granitemoe", "head_dim": 64, "sliding_window": None, "tie_word_embeddings": True}
        | {"attention_multiplier": 0.1, "embedding_multiplier": 4.0, "residual_multiplier": 0.5, "logits_scaling": 2.0},
    ),
    "qwen3-next": ("qwen3-next", _GATED_DELTA | _SHARED),
    "qwen3.5": ("qwen3.5-vl", _GATED_DELTA | {"rope_parameters": _MROPE}),
    "qwen3.5-moe": ("qwen3.5", _GATED_DELTA | _SHARED | {"model_type": "qwen3_5_moe_text", "rope_parameters": _MROPE}),
    "gpt-oss": ("gpt-oss", _HEAD | _WINDOW),
    "gemma3": (
        "gemma3-vl",
        _HEAD
        | _WINDOW
        | {"num_hidden_layers": 6, "layer_types": SLIDING[:1] * 5 + SLIDING[1:2], "query_pre_attn_scalar": 64},
    ),
    "gemma4": ("gemma4-vl", _GEMMA_4),
    "gemma4-moe": (
        "gemma4-vl",
        _GEMMA_4
        | _EXPERTS
        | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "num_kv_shared_layers": 0}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0},
    ),
    "llama4": ("llama4-vl", _HEAD | {"num_local_experts": 16, "intermediate_size_mlp": 256}),
    "deepseek-v3": (
        "deepseek-v3",
        _EXPERTS
        | {"q_lora_rank": 256, "kv_lora_rank": 256, "qk_nope_head_dim": 64, "qk_rope_head_dim": 32, "v_head_dim": 64}
        | {"scoring_func": "sigmoid"},
    ),
    "glm4.5": ("glm4-moe", _HEAD | _EXPERTS | {"num_nextn_predict_layers": 0}),
    "lfm2": ("lfm2", {}),
    "lfm2-moe": (
        "lfm2",
        _EXPERTS | {"model_type": "lfm2_moe", "num_experts": 8, "num_experts_per_tok": 2, "num_dense_layers": 1},
    ),
}


def save_published(folder, name, **changes):
    """Save one of `MODELS` with a tokenizer, and return the folder."""
    base, own = MODELS[name]
    settings = _WIDE | own | changes
    save_architecture(folder, base, **settings)
    config = json.loads(Path(folder, "config.json").read_bytes())
    text = config.get("text_config", config)
    if text.pop("per_layer_config", None):  # transformers writes this in place of Gemma 4's published keys
        text.update({key: settings.get(key) for key in ("global_head_dim", "num_global_key_value_heads")})
    Path(folder, "config.json").write_text(json.dumps(config))
    _keep_to_ascii(folder, _save_tokenizer(folder, has_byte_tokens=name.startswith("gemma4")))
    return Path(folder)


def _save_tokenizer(folder, *, has_byte_tokens):
    """Save a tokenizer of bytes and pairs of letters, in Gemma's style or in GPT-2's. Return its tokens."""
    from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    singles = sorted(pre_tokenizers.ByteLevel.alphabet())
    if has_byte_tokens:
        singles = [*(f"<0x{byte:02X}>" for byte in range(256)), *map(chr, range(33, 127)), "▁", "\n"]
    pairs = list(itertools.product(string.ascii_lowercase, repeat=2))[: _VOCABULARY - len(SPECIAL) - len(singles)]
    tokens = [*SPECIAL, *singles, *map("".join, pairs)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs, byte_fallback=has_byte_tokens))
    if has_byte_tokens:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    named = dict(zip(("pad_token", "bos_token", "eos_token"), SPECIAL, strict=False))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named).save_pretrained(folder)
    return tokens


def _keep_to_ascii(folder, tokens):
    """Shrink the head's other rows, since llama-server lists no probabilities for a part of a character."""
    import torch
    from safetensors.torch import load_file, save_file

    tensors = load_file(path := Path(folder, "model.safetensors"))
    heads = [name for end in ("lm_head.weight", "embed_tokens.weight") for name in tensors if name.endswith(end)]
    rare = [number for number, token in enumerate(tokens) if len(token) > 2 or not token.isascii()]
    tensors[heads[0]][torch.tensor(rare)] *= 0.25
    save_file(tensors, path, {"format": "pt"})
