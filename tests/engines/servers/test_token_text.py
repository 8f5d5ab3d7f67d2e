"""Reading tokens that are listed as text, with the byte-level tokenizer of the tiny models."""

import pytest

from parity.engines.servers.vocabulary import ListedToken, TextReply, Vocabulary, read_tokens

LOST = "\ufffd".encode()


@pytest.fixture
def vocabulary(tiny_model):
    return Vocabulary(tiny_model / "tokenizer.json")


def read(vocabulary, text, *tokens, count=None):
    positions, is_whole = read_tokens(TextReply(text, list(tokens), None, count, "length"), vocabulary)
    return b"".join(vocabulary.bytes_of(token) for token, _ in positions), is_whole


def test_partial_characters_are_restored_from_the_text(vocabulary):
    assert read(vocabulary, "aé", *map(ListedToken, [b"a", LOST, LOST])) == ("aé".encode(), True)


def test_a_token_that_the_text_does_not_confirm_is_unknown(vocabulary):
    assert read(vocabulary, "a\ufffd", *map(ListedToken, [b"a", LOST])) == (b"a", False)
    assert read(vocabulary, "ab", *map(ListedToken, [b"a", b"c"])) == (b"a", False)
    assert read(vocabulary, "aéb", *map(ListedToken, [b"a", b"", "é".encode(), b"b"])) == (b"a", False)


def test_joined_tokens_are_known_only_if_the_count_agrees(vocabulary):
    joined = ListedToken("是".encode(), id=vocabulary.id_of("是".encode()[2:]))
    assert read(vocabulary, "是", joined, count=3) == ("是".encode(), True)
    assert read(vocabulary, "是", joined, count=4) == (b"", False)


def test_the_candidates_end_at_the_first_unknown_one(vocabulary):
    candidates = [ListedToken(data, -place) for place, data in enumerate([b"a", b"b", LOST, b"c"])]
    [(_, known)], _ = read_tokens(TextReply("a", [ListedToken(b"a", 0, None, candidates)], 1, 1, None), vocabulary)
    assert known == [(vocabulary.id_of(b"a"), 0), (vocabulary.id_of(b"b"), -1)]


def test_a_prompt_that_ends_inside_a_character_has_no_text(vocabulary):
    ids = [vocabulary.id_of(bytes([byte])) for byte in "aé".encode()]
    assert (vocabulary.text_of(ids), vocabulary.text_of(ids[:2])) == ("aé", None)
