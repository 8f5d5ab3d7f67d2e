"""A real llama-server for tests and benchmarks, and SmolLM2 as a GGUF file for it to load."""

import json
import os
import shutil
import time
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest

from parity.host.process import Child, free_port
from testkit.faulty_engine import read_tensors

TOOLS = Path(__file__).parents[2] / ".tools" / "bin"
FLOAT32_CACHE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
"""Without these flags the KV cache is float16."""


def llama_server():
    """The program's path. Without one the test is skipped, or fails where PARITY_REQUIRE_TOOLS=1."""
    if found := shutil.which("llama-server") or shutil.which("llama-server", path=TOOLS):
        return found
    reason = "llama-server is neither on PATH nor in .tools/bin: install conda-forge's llama.cpp=*=cpu*"
    if os.environ.get("PARITY_REQUIRE_TOOLS") == "1":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def serve_command(gguf_path, *flags, port="{port}", threads=1):
    """A target's `serve`. Sixteen slots share one cache, so that a whole batch decodes together."""
    sizes = ["-c", "4096", "-np", "16", "-kvu", "-t", str(threads), "--cache-ram", "0", "--no-warmup"]
    return [llama_server(), "-m", str(gguf_path), "--host", "127.0.0.1", "--port", str(port), *sizes, *flags]


@contextmanager
def running(gguf_path, *flags, threads=1):
    """Start a server and give its URL, for a target that is to find one already there."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    child = Child(serve_command(gguf_path, *flags, port=port, threads=threads), Path.cwd())
    try:
        deadline = time.monotonic() + 120
        while not _healthy(url):
            assert child.wait(0.05) is None and time.monotonic() < deadline, child.tail()
        yield url
    finally:
        child.stop()


def _healthy(url):
    try:
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def convert(folder, path, *, interleave=True, dtype="float32"):
    """Write a Llama-architecture model with SmolLM2's tokenizer as a GGUF, and give its path.

    llama.cpp rotates neighbouring values where transformers rotates a head's two halves, so the rows of Q and K must
    be interleaved. `interleave=False` plants the conversion bug of leaving them as they are.
    """
    import gguf

    config = json.loads(Path(folder, "config.json").read_text())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if dtype == "float32" else gguf.LlamaFileType.MOSTLY_F16)
    _describe_model(writer, config)
    _describe_tokenizer(writer, json.loads(Path(folder, "tokenizer.json").read_bytes()), config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, tensor in read_tensors(Path(folder, "model.safetensors")).items():
        if interleave and (count := heads.get(name.split(".")[-2])):
            tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(dtype if tensor.ndim > 1 else "float32", copy=False)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(path)


def _describe_model(writer, config):
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base((config.get("rope_parameters") or config)["rope_theta"])


def _describe_tokenizer(writer, tokenizer, config):
    import gguf

    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
