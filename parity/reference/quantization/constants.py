"""Comparing a quantized model's constants and tokenizer with the original's."""

import json
import math
from collections.abc import Mapping
from typing import Any

from parity.reference.quantization.checkpoint import Checkpoint
from parity.store.records.codec import parse_json
from parity.store.records.judgement import Problem

_CAUSES = {
    "rope_theta": "rope-theta",
    "rope": "rope-scaling",
    "rotary": "head-mapping",
    "_eps": "norm-epsilon",
    "sliding_window": "sliding-window",
    "layer_types": "sliding-window",
    "softcapping": "soft-cap",
    "_heads": "head-mapping",
    "query_pre_attn_scalar": "attention-scale",
    "attention_multiplier": "attention-scale",
    "logit": "logit-scale",
    "hidden_act": "activation",
    "expert": "moe-routing",
    "topk": "moe-routing",
    "routed": "moe-routing",
}
"""The cause that `explain` gives for a wrong constant, by a part of the constant's name. The first match counts."""
_NO_EFFECT = (
    *("quantization_config", "compression_config", "dtype", "transformers_version", "_name_or_path", "architectures"),
    *(
        "use_cache",
        "auto_map",
        "initializer_range",
        "max_position_embeddings",
        "_token_id",
        "dropout",
        "pretraining_tp",
    ),
    "tie_word_embeddings",  # the tensors show whether the head is the right one
    "intermediate_size",  # and whether a wider MLP is only padded
    *("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"),  # these layers only draft tokens
)
_SAMPLE = "It's 2024, and I'LL pay  1234567.89 (don't ask)...\n\n\tdef f(x_1):\n        return self.name  # café\r\n  7"


def folder_differences(quantized: Checkpoint, original: Checkpoint) -> list[Problem]:
    """Return how one folder's `config.json` and `tokenizer.json` differ from another's."""
    found, expected = (_flattened(each.config.get_text_config().to_dict()) for each in (quantized, original))
    # A key that transformers does not define for this architecture is read by nothing.
    known = type(original.config.get_text_config())().to_dict().keys() | {"rope_parameters"}
    names = [
        name
        for name in sorted(found.keys() | expected.keys())
        if name.partition(".")[0] in known and not name.partition(".")[0].endswith(_NO_EFFECT)
    ]
    problems = constant_differences({name: (found.get(name), expected.get(name)) for name in names})
    if (own := read_tokenizer(quantized)) and (pinned := read_tokenizer(original)):
        problems += vocabulary_differences(tokens_of(own), tokens_of(pinned))
        problems += merge_differences(merges_of(own), merges_of(pinned))
        problems = problems or encoding_differences(own, pinned, "the quantized model's tokenizer")
    return problems


def constant_differences(pairs: Mapping[str, tuple[Any, Any]]) -> list[Problem]:
    """Return a problem for each constant whose two values, the quantized model's and then the pin's, differ."""
    return [
        Problem(
            next((cause for part, cause in _CAUSES.items() if part in name), "weights"),
            f"{name} is {_shown(found)} in the quantized model, and {_shown(expected)} in the pin",
        )
        for name, (found, expected) in pairs.items()
        if not _same(found, expected)
    ]


def read_tokenizer(checkpoint: Checkpoint) -> Any:
    """Return the contents of a folder's `tokenizer.json`, or None if it has none."""
    path = checkpoint.folder / "tokenizer.json"
    return parse_json(path.read_bytes(), str(path)) if path.exists() else None


def tokens_of(tokenizer: Any) -> dict[int, str]:
    vocabulary = tokenizer["model"]["vocab"]
    if isinstance(vocabulary, list):
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    added = {each["id"]: each["content"] for each in tokenizer.get("added_tokens", [])}
    return {number: token for token, number in vocabulary.items()} | added


def merges_of(tokenizer: Any) -> list[str]:
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"].get("merges", [])]


def vocabulary_differences(found: Mapping[int, str], expected: Mapping[int, str]) -> list[Problem]:
    """Return a problem if any of the pin's tokens has another text. Tokens that only pad the list do not count."""
    wrong = [number for number, token in sorted(expected.items()) if found.get(number) != token]
    if not wrong:
        return []
    first = f"token {wrong[0]} is {_shown(found.get(wrong[0]))}, and {_shown(expected[wrong[0]])} in the pin"
    return [Problem("prompt-tokens", f"{len(wrong):,} of the quantized model's tokens differ from the pin's: {first}")]


def merge_differences(found: list[str], expected: list[str]) -> list[Problem]:
    if found == expected:
        return []
    return [Problem("prompt-tokens", f"the tokenizer's {len(found):,} merges are not the pin's {len(expected):,}")]


def sample_ids(tokenizer: Any, text: str = _SAMPLE) -> list[int]:
    from tokenizers import Tokenizer

    return list(Tokenizer.from_str(json.dumps(tokenizer | {"padding": None, "truncation": None})).encode(text).ids)


def encoding_differences(found: Any, expected: Any, what: str) -> list[Problem]:
    if sample_ids(found) == sample_ids(expected):
        return []
    return [Problem("prompt-tokens", f"{what} turns a text into other tokens than the pin's does")]


def _flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= _flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def _same(found: Any, expected: Any) -> bool:
    if isinstance(found, int | float) and isinstance(expected, int | float):
        return math.isclose(found, expected, rel_tol=1e-6)  # a file may hold a constant in float32
    return bool(found == expected)


def _shown(value: Any) -> str:
    return "not set" if value is None else f"{value:.7g}" if isinstance(value, float) else repr(value)
