"""Finding the IDs of tokens that a server lists as text. An ID that is in doubt is never guessed."""

import codecs
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from parity.engines.replies import Scored
from parity.engines.servers.vocabulary import Vocabulary

_REPLACEMENT = "\ufffd".encode()
LONGEST_UNFINISHED = 3
"""The most tokens that an output can reach into a character without finishing it."""
_LONGEST_JOINED = 48
"""Joined tokens of more bytes than this are not taken apart."""


@dataclass(frozen=True, slots=True)
class ListedToken:
    """A token as a server lists it. Its bytes may hold U+FFFD where the token has only part of a character."""

    data: bytes
    logprob: float | None = None
    id: int | None = None
    candidates: list["ListedToken"] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class TextReply:
    """A completion from a server that takes text."""

    text: str
    tokens: list[ListedToken]
    prompt_count: int | None
    count: int | None
    """How many tokens the server says that it generated, whether or not it lists them all."""
    finish_reason: str | None
    joins: bool = False
    """An entry may also hold the tokens before it that ended inside a character."""


def read_tokens(reply: TextReply, vocabulary: Vocabulary) -> tuple[list[tuple[int, Scored]], bool]:
    """Return each position's ID and candidates up to the first unknown ID, and whether that is all that was listed."""
    if reply.tokens and all(listed.id is not None for listed in reply.tokens):
        return _with_ids(reply, vocabulary)
    positions: list[tuple[int, Scored]] = []
    rest = reply.text.encode(errors="replace")
    for listed in reply.tokens:
        if listed.data.strip() and rest.startswith(b" " + listed.data):
            return [], False  # The server drops leading spaces, so the tokens before this one are in doubt too.
        # Only a token that stands alone is among its own candidates.
        if reply.joins and not (listed.data.isascii() or any(_is_same(each, listed) for each in listed.candidates)):
            return positions, False
        data = _restored(listed.data, rest)
        token = vocabulary.id_of(data) if data else None
        if token is None:
            # The text leaves out special tokens, and some servers list a token as the vocabulary spells it.
            token = _id_of(listed, vocabulary)
            if token is None:
                return positions, False
            data = vocabulary.bytes_of(token) or b""
            if not rest.startswith(data):
                if not vocabulary.is_special(token):
                    return positions, False
                data = b""
        rest = rest[len(data or b"") :]
        positions.append((token, _candidates(listed, token, vocabulary)))
    # Text that no listed token accounts for would mean that some were left out.
    return positions, not rest.replace(_REPLACEMENT, b"")


def _restored(data: bytes, rest: bytes) -> bytes | None:
    """Return a token's true bytes, which are those at the start of the text that is left.

    Ollama writes U+FFFD for each byte of a partial character, which still shows how long the token is.
    """
    pattern = rb"[\x80-\xff]".join(map(re.escape, data.split(_REPLACEMENT)))
    if _REPLACEMENT in data and rest.startswith(_REPLACEMENT, data.index(_REPLACEMENT)):
        return None  # The text has lost these bytes too.
    found = re.match(pattern, rest)
    return found[0] if found else None


def _id_of(listed: ListedToken, vocabulary: Vocabulary) -> int | None:
    if listed.id is not None:
        return listed.id
    if not listed.data or _REPLACEMENT in listed.data:
        return None
    return vocabulary.id_of_listed(listed.data)


def _is_same(candidate: ListedToken, chosen: ListedToken) -> bool:
    return candidate.id is None and (candidate.data, candidate.logprob) == (chosen.data, chosen.logprob)


def _candidates(listed: ListedToken, chosen: int, vocabulary: Vocabulary) -> Scored:
    """Return the best candidates, as far as their IDs are known.

    The judge takes a token that is not listed to be less likely than the last that is, so the list may have no gap.
    """
    if not listed.candidates:
        return [] if listed.logprob is None else [(chosen, listed.logprob)]
    if broken := [each for each in listed.candidates if each.logprob is None or not math.isfinite(each.logprob)]:
        return [(chosen, broken[0].logprob)]
    known: dict[int, float | None] = {}
    for each in sorted(listed.candidates, key=lambda each: -(each.logprob or 0)):
        token = chosen if _is_same(each, listed) else _id_of(each, vocabulary)
        if token is None or token in known:
            break
        known[token] = each.logprob
    return list(known.items())


def _with_ids(reply: TextReply, vocabulary: Vocabulary) -> tuple[list[tuple[int, Scored]], bool]:
    """Read a list that has IDs. llama-server joins a token that ends inside a character to the one after it.

    The joined tokens are known only if a single way to split them agrees with the server's count of tokens.
    """
    splits = [_fewest_tokens(_joined_bytes(listed, vocabulary), vocabulary) for listed in reply.tokens]
    least = len(splits) + sum(len(each[0]) for each in splits if each) + reply.text.endswith("\ufffd")
    positions: list[tuple[int, Scored]] = []
    for listed, ways in zip(reply.tokens, splits, strict=True):
        if listed.id is None or len(ways) != 1 or (ways[0] and reply.count != least):
            return positions, False
        positions += [(token, []) for token in ways[0]]
        positions.append((listed.id, _candidates(listed, listed.id, vocabulary)))
    return positions, True


def _joined_bytes(listed: ListedToken, vocabulary: Vocabulary) -> bytes:
    """Return the bytes of the earlier tokens that an entry holds before those of its own."""
    own = None if listed.id is None else vocabulary.bytes_of(listed.id)
    before = listed.data.removesuffix(own) if own and listed.data.endswith(own) else b""
    return before if unfinished_end(before) else b""


def unfinished_end(data: bytes) -> bytes:
    """Return the bytes at the end that begin a character and do not finish it."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(data)
    return decoder.getstate()[0]


def _fewest_tokens(data: bytes, vocabulary: Vocabulary) -> list[list[int]]:
    """Return the shortest ways to make these bytes from tokens that each end inside a character."""

    def ways(start: int, count: int) -> Iterator[list[int]]:
        if not count:
            yield from [[]] * (start == len(data))
            return
        for end in range(start + 1, len(data) + 1):
            if (token := vocabulary.id_of(data[start:end])) is not None and unfinished_end(data[:end]):
                yield from ([token, *rest] for rest in ways(end, count - 1))

    counts = range(2 * LONGEST_UNFINISHED + 1) if len(data) <= _LONGEST_JOINED else ()
    return next((found for count in counts if (found := list(ways(0, count)))), [])
