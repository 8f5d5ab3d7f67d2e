"""A real llama-server for tests and benchmarks, and GGUF files for it to load."""

import json
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import httpx

from parity.host.process import Child, free_port
from testkit.faulty_engine import read_tensors
from testkit.models import END, VOCABULARY, save_tiny
from testkit.tools import need_tool

FLOAT32_CACHE = ("-ctk", "f32", "-ctv", "f32", "-fa", "off")
"""Without these flags the KV cache is float16."""
_PRINTABLE = 94
"""The tiny tokenizer's first tokens are the printable ASCII characters."""


def llama_server():
    """The program's path. Without one the test is skipped, or fails where PARITY_REQUIRE_TOOLS=1."""
    return need_tool("llama-server")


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


def save_tiny_for_gguf(folder, architecture="llama", **config):
    """A tiny model that llama.cpp can quantize and serve: its rows fill whole blocks, and it writes only ASCII."""
    import torch
    from safetensors.torch import load_file, save_file

    shape = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": VOCABULARY + 1, "initializer_range": 0.06}
    save_tiny(folder, architecture, **shape | config)
    # llama.cpp refuses a tokenizer without merges.
    tokenizer = json.loads((path := Path(folder, "tokenizer.json")).read_bytes())
    tokenizer["model"]["merges"] = [["~", "~"]]
    tokenizer["model"]["vocab"] |= {"<end>": END, "~~": VOCABULARY}
    path.write_text(json.dumps(tokenizer))
    # The server lists no probabilities for a part of a character.
    tensors = load_file(path := Path(folder, "model.safetensors"))
    for name in tensors.keys() & {"lm_head.weight", "embed_out.weight"}:
        tensors[name] *= torch.where(torch.arange(len(tensors[name])) < _PRINTABLE, 3, 0.1)[:, None]
    save_file(tensors, path, {"format": "pt"})
    return folder


def quantize(source, path, kind, *flags):
    """Quantize a GGUF with llama-quantize, and give the new file's path."""
    subprocess.run([need_tool("llama-quantize"), *flags, source, path, kind, "1"], check=True, capture_output=True)
    return Path(path)


def convert(folder, path, *, interleave=True, dtype="float32", pre="smollm", **constants):
    """Write a Llama-architecture model with a byte-level BPE tokenizer as a GGUF, and give its path.

    llama.cpp rotates neighbouring values where transformers rotates a head's two halves, so the rows of Q and K must
    be interleaved. `interleave=False` plants the conversion bug of leaving them as they are, and `constants`
    plant other values than those of `config.json`.
    """
    import gguf

    config = json.loads(Path(folder, "config.json").read_text()) | constants
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32 if dtype == "float32" else gguf.LlamaFileType.MOSTLY_F16)
    _describe_model(writer, config)
    _describe_tokenizer(writer, json.loads(Path(folder, "tokenizer.json").read_bytes()), config, pre)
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
    writer.add_rope_freq_base(config.get("rope_theta") or config["rope_parameters"]["rope_theta"])


def _describe_tokenizer(writer, tokenizer, config, pre):
    import gguf

    special = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | special
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(
        [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
