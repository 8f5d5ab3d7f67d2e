"""Tiny checkpoints of today's architectures, with the seeded weights that `parity add --tiny` draws.

Each has four layers, a hidden size of 64, 512 tokens and no tokenizer. Windows and RoPE switch-overs are as long as in
the published models, unless a test passes shorter ones.
"""

import copy
import json
from pathlib import Path

from parity.store.host.files import write_atomic
from parity.store.workspace.seeded import weights_file

SLIDING = ["sliding_attention", "full_attention"] * 2


def _stack(**settings):
    return {"vocab_size": 512, "hidden_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | settings


def _decoder(model_type, head_dim=16, num_hidden_layers=4, **settings):
    """Return a config with grouped-query attention. A size of None is left for the architecture to work out."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 16384}
    sizes = {"head_dim": head_dim, "num_hidden_layers": num_hidden_layers, "intermediate_size": 128}
    given = {key: value for key, value in sizes.items() if value}
    return _stack(model_type=model_type, **heads, **given) | settings


def _experts(count_key, **settings):
    return {count_key: 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32} | settings


def _yarn(**settings):
    return {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 4096} | settings


_GROUPED_EXPERTS = _experts("n_routed_experts", n_group=2, topk_group=1, routed_scaling_factor=2.5)
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 32}
_GATED_DELTA = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}

TEXT_MODELS = {
    "llama3": _decoder(
        "llama",
        tie_word_embeddings=True,
        max_position_embeddings=65536,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    ),
    "mistral": _decoder("mistral", sliding_window=4096),
    "qwen3-moe": _decoder("qwen3_moe", **_experts("num_experts", norm_topk_prob=True)),
    "qwen3-next": _decoder("qwen3_next", **_GATED_DELTA, **_experts("num_experts", shared_expert_intermediate_size=32)),
    "qwen3.5": _decoder(
        "qwen3_5_text",
        **_GATED_DELTA,
        rope_parameters={
            "rope_type": "default",
            "rope_theta": 1e4,
            "partial_rotary_factor": 0.5,
            "mrope_section": [2, 1, 1],
        },
    ),
    "gemma2": _decoder("gemma2", layer_types=SLIDING, query_pre_attn_scalar=16),
    "gemma3": _decoder("gemma3_text", layer_types=SLIDING, query_pre_attn_scalar=16, sliding_window=512),
    "gemma4": _decoder(
        "gemma4_text",
        layer_types=SLIDING,
        global_head_dim=32,
        num_kv_shared_layers=2,
        vocab_size_per_layer_input=512,
        hidden_size_per_layer_input=16,
        final_logit_softcapping=30.0,
    ),
    "gpt-oss": _decoder(
        "gpt_oss", layer_types=SLIDING, num_local_experts=8, num_experts_per_tok=2, rope_parameters=_yarn()
    ),
    "deepseek-v3": _decoder(
        "deepseek_v3",
        head_dim=None,
        **_GROUPED_EXPERTS,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        rope_parameters=_yarn(mscale=1.0, mscale_all_dim=1.0),
    ),
    "glm4-moe": _decoder("glm4_moe", **_GROUPED_EXPERTS, attention_bias=True, use_qk_norm=True),
    "llama4": _decoder("llama4_text", num_local_experts=4, interleave_moe_layer_step=2, intermediate_size_mlp=128),
    "mamba2": _stack(
        model_type="mamba2", num_hidden_layers=4, num_heads=8, head_dim=16, n_groups=2, state_size=16, chunk_size=32
    ),
    "falcon-h1": _decoder("falcon_h1", **_MAMBA, mamba_d_ssm=128),
    "granite-hybrid": _decoder(
        "granitemoehybrid",
        head_dim=None,
        **_MAMBA,
        layer_types=["mamba", "attention"] * 2,
        attention_multiplier=0.25,
        shared_intermediate_size=64,
    ),
    "lfm2": _decoder("lfm2", head_dim=None, layer_types=["conv", "full_attention"] * 2, block_auto_adjust_ff_dim=False),
    "nemotron-h": _decoder(
        "nemotron_h",
        num_hidden_layers=None,
        layers_block_type=["mamba", "moe", "attention", "mlp"],
        **_experts("n_routed_experts", moe_shared_expert_intermediate_size=32),
        mamba_num_heads=8,
        mamba_head_dim=16,
        n_groups=2,
        ssm_state_size=16,
        chunk_size=32,
    ),
    "phi3": _decoder(
        "phi3",
        head_dim=None,
        original_max_position_embeddings=4096,
        rope_parameters={
            "rope_type": "longrope",
            "rope_theta": 1e4,
            "short_factor": [1 + pair / 8 for pair in range(8)],
            "long_factor": [1.0 + pair**2 for pair in range(8)],
        },
    ),
    "olmo3": _decoder("olmo3", layer_types=SLIDING, sliding_window=4096),
}

_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 28, "patch_size": 14}
# Each wraps the text model whose name it has without "-vl".
WRAPPERS = {
    "qwen3.5-vl": {
        "model_type": "qwen3_5",
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "vision_config": {
            "depth": 1,
            "hidden_size": 32,
            "intermediate_size": 32,
            "num_heads": 2,
            "num_position_embeddings": 16,
            "out_hidden_size": 64,
        },
    },
    "gemma3-vl": {
        "model_type": "gemma3",
        "architectures": ["Gemma3ForConditionalGeneration"],
        "mm_tokens_per_image": 4,
        "vision_config": _TOWER | _PATCHES,
    },
    "gemma4-vl": {
        "model_type": "gemma4",
        "architectures": ["Gemma4ForConditionalGeneration"],
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    },
    "llama4-vl": {
        "model_type": "llama4",
        "architectures": ["Llama4ForConditionalGeneration"],
        "vision_config": _TOWER
        | _PATCHES
        | {"vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32},
    },
}
NAMES = [*TEXT_MODELS, *WRAPPERS]


def config_of(name, **changes):
    """Return an architecture's whole config.json. The changes apply to its text model."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    text = copy.deepcopy(TEXT_MODELS[name.removesuffix("-vl")]) | changes
    if name in WRAPPERS:
        settings = copy.deepcopy(WRAPPERS[name]) | {"text_config": text}
    else:
        settings = text | {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text["model_type"]]]}
    return json.loads(AutoConfig.for_model(**settings).to_json_string())


def save_architecture(folder, name, seed=0, **changes):
    """Save a float32 checkpoint of one of `NAMES` in a folder, and return the folder."""
    from parity.reference.tiny.model import config_file, recipe_for

    config = config_of(name, **changes)
    write_atomic(Path(folder, "config.json"), config_file(config))
    write_atomic(Path(folder, "model.safetensors"), weights_file(recipe_for(config), seed))
    return folder
