"""Texts for the tokens that no golden foresaw."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.store.records.judgement import Divergence, Judgement
from parity.store.records.row import Pin
from parity.store.workspace.pins import local_file
from parity.store.workspace.root import Workspace


def _tokenizer(workspace: Workspace, pin: Pin, weights: Path | None) -> Any:
    """Return the pinned tokenizer if this machine has it, or else None. Nothing is downloaded for this."""
    from tokenizers import Tokenizer

    path = local_file(workspace, pin, "tokenizer.json", weights)
    return path and Tokenizer.from_file(str(path))


def token_texts(workspace: Workspace, pin: Pin, ids: set[int], weights: Path | None = None) -> dict[int, str]:
    if not ids or not (tokenizer := _tokenizer(workspace, pin, weights)):
        return {}
    known = (token for token in ids if 0 <= token < tokenizer.get_vocab_size())
    return {token: tokenizer.decode([token], skip_special_tokens=False) for token in known}


def decoder_of(workspace: Workspace, pin: Pin, weights: Path | None) -> Callable[[list[int]], str]:
    """Return a function from IDs to their text, which spells out the IDs where the tokenizer cannot say."""
    tokenizer = _tokenizer(workspace, pin, weights)

    def decode(ids: list[int]) -> str:
        if tokenizer and all(0 <= token < tokenizer.get_vocab_size() for token in ids):
            return str(tokenizer.decode(ids, skip_special_tokens=False))
        return "".join(f"<{token}>" for token in ids)

    return decode


def with_texts(judgement: Judgement, workspace: Workspace, pin: Pin, weights: Path | None) -> Judgement:
    pairs = [
        pair
        for result in judgement.prompts
        for each in result.divergences
        for pair in ((each.expected, each.expected_text), (each.actual, each.actual_text))
    ]
    texts = token_texts(workspace, pin, {token for token, text in pairs if token is not None and text is None}, weights)

    def filled(each: Divergence) -> Divergence:
        expected, actual = (None if token is None else texts.get(token) for token in (each.expected, each.actual))
        return replace(each, expected_text=each.expected_text or expected, actual_text=each.actual_text or actual)

    if not texts:
        return judgement
    results = [replace(result, divergences=list(map(filled, result.divergences))) for result in judgement.prompts]
    return replace(judgement, prompts=results)
