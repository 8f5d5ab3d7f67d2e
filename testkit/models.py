"""Small checkpoints of real architectures, with random weights and a byte-level tokenizer."""

VOCABULARY = 257
END = 256
PYTHIA = "EleutherAI/pythia-14m"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_SHAPE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
_ARCHITECTURES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 2},
    "qwen3": {"intermediate_size": 128, "num_key_value_heads": 2, "head_dim": 16},
    "gpt_neox": {"intermediate_size": 128},
    "gpt2": {},
}
ARCHITECTURES = list(_ARCHITECTURES)


def save_tiny(folder, architecture="llama", seed=0, end_ids=END, shard_size="1GB", **config):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    tokens = {"vocab_size": VOCABULARY, "bos_token_id": END, "eos_token_id": END}
    # Weights this large give varied tokens and clear margins, where the usual ones repeat a single token.
    settings = {**_SHAPE, **_ARCHITECTURES.get(architecture, {}), **tokens, "initializer_range": 0.2, **config}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **settings))
    model.generation_config.eos_token_id = end_ids
    model.save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder


def byte_tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: number for number, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
