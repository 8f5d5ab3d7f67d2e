"""Comparing a GGUF file's tokenizer with the pin's."""

from typing import Any

from parity.reference.quantization.checkpoint import Checkpoint
from parity.reference.quantization.constants import (
    encoding_differences,
    merge_differences,
    merges_of,
    read_tokenizer,
    sample_ids,
    tokens_of,
    vocabulary_differences,
)
from parity.reference.quantization.gguf.file import GgufFile
from parity.store.records.codec import parse_json
from parity.store.records.judgement import Problem

_ENDINGS = "'(?:[stmd]|re|ve|ll)"
_WORDS = rf"{_ENDINGS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|\s+(?!\S)"
_NEWER_WORDS = rf"(?i:{_ENDINGS})|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA_3 = ("llama-bpe", "llama3", "llama-v3")
_SPLITS = {
    ("default",): [r"[\p{P}$+<=>^~|]+", _WORDS, r"\p{N}+", "[0-9]{3}"],
    ("gpt-2", "phi-2", "olmo", "mpt", "refact"): [_WORDS],  # the converter also calls Granite's "refact"
    ("smollm", "starcoder", "refact", "command-r"): [r"\p{N}", _WORDS],
    ("qwen2", "deepseek-r1-qwen", "stablelm2"): [_NEWER_WORDS + r"|\p{N}"],
    (*_LLAMA_3, "dbrx", "smaug-bpe"): [_NEWER_WORDS + r"|\p{N}{1,3}"],
}
"""By the name that a file gives its pre-tokenizer, the patterns at which llama.cpp splits a text, one after another."""
_STARTS_BY_DEFAULT = (*_LLAMA_3, "falcon3", "falcon-h1", "pixtral", "midm-2.0", "lfm2", "tekken", "chameleon")


def tokenizer_differences(file: GgufFile, original: Checkpoint) -> list[Problem]:
    if not (pinned := read_tokenizer(original)):
        return []
    # The converter writes the mark of a space in an added token as a space.
    found, expected = (
        {number: token.replace("▁", " ") for number, token in tokens}
        for tokens in (enumerate(file.value("tokenizer.ggml.tokens", [])), tokens_of(pinned).items())
    )
    size = original.config.get_text_config().vocab_size
    if file.architecture == "gemma3" and "token_embd.weight" in file.tensors:
        # The converters may cut off the added tokens that stand for images.
        rows = min(file.tensors["token_embd.weight"].shape[0], len(found))
        found = {number: token for number, token in found.items() if number < rows}
        size = min(size, max(rows, len(pinned["model"]["vocab"])))
    problems = vocabulary_differences(found, {number: token for number, token in expected.items() if number < size})
    if file.value("tokenizer.ggml.model") == "gpt2":
        problems += merge_differences(file.value("tokenizer.ggml.merges", []), merges_of(pinned))
        problems += _pre_tokenizer(file, pinned)
    problems += _start_token(file, original, pinned)
    end, ends = file.value("tokenizer.ggml.eos_token_id"), _end_tokens(original, tokens_of(pinned))
    if ends and end not in (None, *ends):
        problems.append(Problem("stopping", f"the end token is {end} in the quantized model, and {ends} in the pin"))
    return problems


def _pre_tokenizer(file: GgufFile, pinned: Any) -> list[Problem]:
    """Tokenize a sample as llama.cpp would. Several names are right for one model, so the name alone shows nothing."""
    name = file.value("tokenizer.ggml.pre") or "default"
    found = [_differences_with(_SPLITS[names], pinned, name) for names in _SPLITS if name in names]
    return min(found, key=len, default=[])


def _differences_with(patterns: list[str], pinned: Any, name: str) -> list[Problem]:
    split = {"type": "Split", "behavior": "Isolated", "invert": False}
    steps = [split | {"pattern": {"Regex": pattern}} for pattern in patterns]
    steps.append({"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False})
    own = pinned | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}}
    return encoding_differences(own, pinned, f"the pre-tokenizer '{name}'")


def _start_token(file: GgufFile, original: Checkpoint, pinned: Any) -> list[Problem]:
    by_default = file.value("tokenizer.ggml.model") != "gpt2" or file.value("tokenizer.ggml.pre") in _STARTS_BY_DEFAULT
    adds = file.value("tokenizer.ggml.add_bos_token", by_default)
    added = sample_ids(pinned, "")[:1]
    declared = _settings(original, "tokenizer_config.json").get("add_bos_token")
    # llama.cpp starts every text of Gemma 4 with the token, whatever the file or the pin says.
    if adds not in (bool(added), declared) and file.architecture != "gemma4":
        message = f"add_bos_token is {adds} in the quantized model, and {bool(added)} in the pin"
        return [Problem("prompt-tokens", message)]
    start = file.value("tokenizer.ggml.bos_token_id")
    if adds and added and start not in (None, *added):
        message = f"the start token is {start} in the quantized model, and {added[0]} in the pin"
        return [Problem("prompt-tokens", message)]
    return []


def _settings(original: Checkpoint, name: str) -> Any:
    path = original.folder / name
    return parse_json(path.read_bytes(), str(path)) if path.exists() else {}


def _end_tokens(original: Checkpoint, tokens: dict[int, str]) -> list[int]:
    """Return every ID that one of the pin's files calls an end token."""
    named = [getattr(original.config.get_text_config(), "eos_token_id", None)]
    for settings in (_settings(original, name) for name in ("generation_config.json", "tokenizer_config.json")):
        text = token["content"] if isinstance(token := settings.get("eos_token"), dict) else token
        named += [settings.get("eos_token_id"), *(number for number, each in tokens.items() if each == text)]
    return sorted({end for each in named for end in (each if isinstance(each, list) else [each]) if end is not None})
