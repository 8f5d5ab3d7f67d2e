"""Shrinking full-size configs, spelt as published models spell them."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from parity.reference import architecture
from parity.reference.patching import applied, on_output
from parity.reference.tiny.model import config_file, design
from parity.store.workspace.seeded import weights_file

YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
# Each has the settings that the tiny config must have. The sizes that are left out are transformers' full-size ones.
CASES = {
    "experts after dense layers": (
        {
            "model_type": "deepseek_v3",
            "num_hidden_layers": 8,
            "rope_scaling": YARN,
            "num_nextn_predict_layers": 1,
            "eos_token_id": 128001,
        },
        {"rope_scaling": YARN, "num_hidden_layers": 4, "num_nextn_predict_layers": 0, "eos_token_id": 511},
    ),
    "a pattern of layers": (
        {"model_type": "nemotron_h", "num_hidden_layers": 12, "hybrid_override_pattern": "MEMEM*EMEM*E"},
        {"hybrid_override_pattern": "MEMEM*", "num_hidden_layers": 6},
    ),
    "a global layer that no list shows": (
        {"model_type": "gemma3_text", "sliding_window": 1024, "sliding_window_pattern": 6},
        {"num_hidden_layers": 6, "sliding_window": 1024},
    ),
    "multipliers that would silence blocks": (
        {
            "model_type": "granite",
            "embedding_multiplier": 12.0,
            "residual_multiplier": 0.22,
            "attention_multiplier": 2.0**-10,
            "logits_scaling": 16.0,
            "tie_word_embeddings": True,
        },
        {"residual_multiplier": 0.22, "logits_scaling": 16.0},
    ),
    "the class of another type": (
        {"model_type": "renamed", "architectures": ["Qwen3ForCausalLM"], "auto_map": {"AutoConfig": "own.Config"}},
        {"model_type": "qwen3", "auto_map": None},
    ),
}


def load(tiny, folder):
    (folder / "config.json").write_bytes(config_file(tiny.config))
    (folder / "model.safetensors").write_bytes(b"".join(weights_file(tiny.recipe, 1)))
    options = {"output_loading_info": True, "attn_implementation": "eager"}
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    assert not report["missing_keys"]
    return model.requires_grad_(False)


@pytest.mark.parametrize("case", CASES)
def test_the_tiny_model_keeps_its_settings_and_every_block_moves_the_logits(case, tmp_path):
    given, kept = CASES[case]
    tiny = design(given, "config.json", keep_vocabulary=False)
    assert {key: tiny.config.get(key) for key in kept} == kept
    assert tiny.recipe.size < 8e6 < 1e9 < tiny.weights[0]

    model, ids = load(tiny, tmp_path), torch.arange(10, 400, 13)[None]
    output = model(ids, output_attentions=True)
    assert 1.5 < output.logits.std() < 4 and (output.logits.argmax(-1) == ids).float().mean() < 0.2
    assert all(weights[0, :, -1].amax(-1).mean() > 2 / ids.shape[1] for weights in output.attentions)
    for block in architecture.blocks(model):
        with applied([on_output(block.last_module, torch.zeros_like)]):
            assert (model(ids).logits - output.logits).std() > 0.05, block.name


def test_a_wrapper_keeps_its_tower_and_its_layers_that_share_keys(tmp_path):
    text = {"num_hidden_layers": 12, "num_kv_shared_layers": 6, "head_dim": 32, "global_head_dim": 64}
    text["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"] * 4
    given = {
        "model_type": "gemma4",
        "text_config": text,
        "vision_config": {"position_embedding_size": 16, "num_hidden_layers": 2},
    }
    tiny = design(given | {"dtype": "bfloat16"}, "config.json", keep_vocabulary=False)
    assert tiny.recipe.dtype == "BF16" and any("vision_tower" in name for name in tiny.recipe.tensors)
    attention = [block.module for block in architecture.blocks(load(tiny, tmp_path), "attention")]
    assert len(attention) == 6 and len({(each.is_sliding, each.is_kv_shared_layer) for each in attention}) == 4
