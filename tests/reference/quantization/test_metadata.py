"""A constant that a GGUF file lacks counts as what llama.cpp takes in its place."""

import gguf
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.gguf.file import GgufFile
from parity.reference.quantization.gguf.metadata import metadata_differences

SHAPE = {"num_hidden_layers": 4, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 16}
BASICS = {"block_count": 4, "embedding_length": 64, "attention.head_count": 4, "attention.layer_norm_rms_epsilon": 1e-6}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 512}
WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
OLMO_3 = {"model_type": "olmo3", "sliding_window": 32}
GEMMA_3 = {"model_type": "gemma3_text", "sliding_window": 32}
OLLAMA_KEYS = {WINDOW: 32, "rope.freq_base": None, "rope.global.freq_base": 1e6, "rope.local.freq_base": 1e4}
GRANITE = {"model_type": "granite", "attention_multiplier": 0.25, "residual_multiplier": 0.5}


class Pin(Checkpoint):
    """A checkpoint without tensors."""

    def __init__(self, folder, model_type="llama", **config):
        self.folder = folder
        self.config = AutoConfig.for_model(model_type, **SHAPE, rms_norm_eps=1e-6, eos_token_id=None, **config)


def written(folder, architecture, keys):
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture)
    for key, value in keys.items():
        name = key if key.startswith("tokenizer.") else f"{architecture}.{key}"
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return GgufFile(folder / "model.gguf")


@pytest.mark.parametrize(
    ("architecture", "config", "right", "wrong", "cause"),
    [
        ("olmo2", OLMO_3, {WINDOW: 32}, {}, "sliding-window"),
        ("olmo2", OLMO_3, {WINDOW: 32, PATTERN: 4}, {WINDOW: 32, PATTERN: 2}, "sliding-window"),
        (
            "olmo2",
            OLMO_3,
            {WINDOW: 32, PATTERN: [True] * 3 + [False]},
            {WINDOW: 32, PATTERN: [True] * 4},
            "sliding-window",
        ),
        ("olmo2", {"model_type": "olmo2"}, {}, {WINDOW: 32}, "sliding-window"),
        ("llama", {"model_type": "mistral"}, {}, {WINDOW: 32}, "sliding-window"),
        (
            "gemma2",
            {"model_type": "gemma2", "final_logit_softcapping": 20.0},
            {"final_logit_softcapping": 20.0},
            {},
            "soft-cap",
        ),
        ("gemma3", GEMMA_3, OLLAMA_KEYS, OLLAMA_KEYS | {"rope.local.freq_base": 2e4}, "rope-theta"),
        ("granite", GRANITE, {"residual_scale": 0.5}, {}, "weights"),
        (
            "llama",
            {"rope_parameters": YARN | {"beta_fast": 16.0}},
            YARN_KEYS | {"rope.scaling.yarn_beta_fast": 16.0},
            YARN_KEYS,
            "rope-scaling",
        ),
        (
            "llama",
            {"rope_parameters": YARN},
            YARN_KEYS,
            YARN_KEYS | {"rope.scaling.yarn_beta_slow": 2.0},
            "rope-scaling",
        ),
    ],
)
def test_a_missing_or_wrong_constant_is_named(tmp_path, architecture, config, right, wrong, cause):
    pin = Pin(tmp_path, **config)
    theta = pin.config.rope_parameters.get("full_attention", pin.config.rope_parameters)["rope_theta"]
    for keys, causes in ((right, []), (wrong, [cause])):
        file = written(tmp_path, architecture, BASICS | {"rope.freq_base": theta} | keys)
        assert [each.code for each in metadata_differences(file, pin)] == causes


@pytest.mark.parametrize(
    ("has_start", "keys", "words"),
    [
        (False, {"pre": "gpt-2"}, None),
        (False, {"pre": "olmo", "add_bos_token": False}, None),
        (False, {"pre": "refact"}, None),
        (False, {"pre": "smollm"}, "the pre-tokenizer 'smollm'"),
        (False, {}, "the pre-tokenizer 'default'"),
        (False, {"pre": "gpt-2", "add_bos_token": True}, "add_bos_token is True"),
        (True, {"pre": "gpt-2", "add_bos_token": True, "bos_token_id": 0}, None),
        (True, {"pre": "gpt-2"}, "add_bos_token is False"),
        (True, {"pre": "gpt-2", "add_bos_token": True, "bos_token_id": 1}, "the start token is 1"),
    ],
)
def test_a_tokenizer_that_splits_or_starts_a_text_otherwise_is_named(tmp_path, has_start, keys, words):
    tokens = ["<s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "24", "'s"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, [("2", "4"), ("'", "s")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if has_start:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    keys = keys | {"model": "gpt2", "tokens": tokens, "merges": ["2 4", "' s"]}
    file = written(tmp_path, "llama", BASICS | {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    messages = [each.message for each in metadata_differences(file, Pin(tmp_path))]
    assert [words in message for message in messages] == [True] * bool(words)
