"""Texts for the tokens that no golden foresaw."""

from pathlib import Path

from msgspec.structs import replace

from parity.store.records.judgement import Divergence, Judgement
from parity.store.records.row import Pin
from parity.store.workspace.pins import local_file
from parity.store.workspace.root import Workspace


def token_texts(workspace: Workspace, pin: Pin, ids: set[int], weights: Path | None = None) -> dict[int, str]:
    """Return each token's text, if this machine has the pinned tokenizer. Nothing is downloaded for this."""
    if not ids or not (path := local_file(workspace, pin, "tokenizer.json", weights)):
        return {}
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    known = (token for token in ids if 0 <= token < tokenizer.get_vocab_size())
    return {token: tokenizer.decode([token], skip_special_tokens=False) for token in known}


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
