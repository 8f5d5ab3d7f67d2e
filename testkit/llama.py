"""A real llama-server for tests and benchmarks, and GGUF files for it to load."""

import importlib
import json
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx

from parity.store.host.process import Child, free_port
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


def convert(folder, path, *, dtype="float32", pre=None, interleave=True, fuse_experts=False, **constants):
    """Convert a model with llama.cpp's own converter, and give the file's path.

    The converter knows published tokenizers by a hash, so any other is declared to split a text as GPT-2's does, or
    as `pre` names. `interleave=False` plants the bug of leaving the rows of a Llama's Q and K as they are, and
    `constants` plant other values than those of `config.json`.
    """
    converter = _converter()
    config = converter.ModelBase.load_hparams(Path(folder), False)
    text = config.get("text_config", config)
    # The converter reads the config through transformers, whose newer versions drop some of Gemma 4's keys.
    stored = json.loads(Path(folder, "config.json").read_bytes())
    text.update(stored.get("text_config", stored) | text | constants)
    if "rope_theta" in constants and "rope_parameters" in text:
        text["rope_parameters"].get("full_attention", text["rope_parameters"])["rope_theta"] = text.pop("rope_theta")
    kind = converter.ModelBase.from_model_architecture(
        converter.get_model_architecture(config, converter.ModelType.TEXT)
    )
    file_type = converter.gguf.LlamaFileType[{"float32": "ALL_F32", "float16": "MOSTLY_F16"}[dtype]]
    model = kind(Path(folder), file_type, Path(path), hparams=config, fuse_gate_up_exps=fuse_experts)
    recognize = model.get_vocab_base_pre
    model.get_vocab_base_pre = lambda tokenizer: pre or (recognize(tokenizer) if len(tokenizer) > 10_000 else "gpt-2")
    if not interleave:
        model.undo_permute = False
    model.write()
    return Path(path)


@cache
def _converter():
    """Import the converter, since a process for each file would spend seconds on importing torch.

    It needs the version of the gguf library that comes with it, which must not take the place of the installed one.
    """

    def take_out_gguf():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}

    script = Path(need_tool("convert_hf_to_gguf.py", ".tools/converter"))
    installed, search_path = take_out_gguf(), list(sys.path)
    sys.path[:0] = [str(script.parent), str(script.with_name("gguf-py"))]
    try:
        return importlib.import_module(script.stem)
    finally:
        take_out_gguf()
        sys.modules.update(installed)
        sys.path[:] = search_path
