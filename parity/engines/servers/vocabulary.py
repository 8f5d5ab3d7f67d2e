"""Turning prompt IDs into text, and listed tokens back into IDs, with the pinned tokenizer. An ID is never guessed."""

import codecs
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from parity.engines.base import Job
from parity.engines.replies import Scored
from parity.errors import CannotRun, brief
from parity.store.records.golden import Expected
from parity.store.workspace.pins import local_file, resolve

_FILE = "tokenizer.json"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_REPLACEMENT = "\ufffd".encode()
LONGEST_UNFINISHED = 3
"""The most tokens that an output can reach into a character without finishing it."""
_LONGEST_JOINED = 48
"""Joined tokens of more bytes than this are not taken apart."""


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte for which each character of a byte-level vocabulary stands."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, source: Path | str) -> None:
        """`source` is a tokenizer.json, or what it holds."""
        from tokenizers import Tokenizer

        try:
            text = source.read_text("utf-8") if isinstance(source, Path) else source
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises a plain Exception
            raise CannotRun(f"cannot read {source} ({brief(error)}).") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._is_byte_level = '"ByteLevel"' in json.dumps(json.loads(text).get("decoder"))
        self._added = self._tokenizer.get_added_tokens_decoder()
        self._opening, self._closing = self._around("a", self._tokenizer.encode("a").ids) or ([], [])
        self._altered: dict[bytes, int | None] = {}

    @classmethod
    def of(cls, job: Job) -> "Vocabulary":
        """Return the vocabulary of the job's model, downloading its tokenizer, and nothing else, if need be."""
        pin = job.pin
        if _FILE not in pin.files:
            raise CannotRun(
                f"the {job.target.engine} engine sends text, so it needs the model's {_FILE}, and the row pins none. "
                "Use an engine that takes token IDs."
            )
        if path := local_file(job.workspace, pin, _FILE, job.weights):
            return cls(path)
        found = resolve(job.workspace, replace(pin, files={_FILE: pin.files[_FILE]}), job.weights)
        if mismatch := found.mismatch(pin):
            raise CannotRun(mismatch)
        return cls(found.paths[_FILE])

    def learn_from(self, prompt: Expected) -> None:
        """Take the tokens that surround every text, such as BOS, from a prompt that the reference tokenized."""
        if around := self._around(prompt.text or "", prompt.prompt_ids):
            self._opening, self._closing = around

    def learn_listing(self, listed: Callable[[int, bytes], bytes]) -> None:
        """Learn how a server alters the tokens that it lists. `listed` gives its text for an ID and its bytes."""
        alike = defaultdict(list)
        for token, data in self._bytes.items():
            alike[listed(token, data)].append(token)
        self._altered = {
            text: tokens[0] if len(tokens) == 1 else None
            for text, tokens in alike.items()
            if any(self._bytes[token] != text for token in tokens)
        }

    def decoded_alone(self, token: int) -> bytes:
        """Return the tokenizer's own text for one token, in which SentencePiece drops a leading space."""
        return str(self._tokenizer.decode([token], skip_special_tokens=False)).encode()

    def text_of(self, ids: list[int]) -> str | None:
        """Return the text that a correct server turns into exactly these IDs, or None if there is no such text."""
        inner = ids[len(self._opening) : len(ids) - len(self._closing)]
        text: str = self._tokenizer.decode(inner, skip_special_tokens=False)
        return text if text and self._opening + self.plain_ids(text) + self._closing == ids else None

    def id_of(self, data: bytes) -> int | None:
        """Return the one token with these bytes, or None if there is none or several."""
        return self._ids.get(data)

    def id_of_listed(self, text: bytes) -> int | None:
        """Return the one token that a server lists this way, which may be the vocabulary's spelling, as in "ĠParis"."""
        if text in self._altered:
            return self._altered[text]
        token: int | None = self._ids.get(text, self._tokenizer.token_to_id(text.decode(errors="replace")))
        return token

    def bytes_of(self, token: int) -> bytes | None:
        return self._bytes.get(token)

    def is_special(self, token: int) -> bool:
        """Return whether a server may leave this token out of its text."""
        return token in self._added

    def ids_of(self, text: str) -> list[int]:
        """Return the usual tokens of a text that stands in the middle of another, as far as they spell it exactly."""
        data, ids = text.encode(errors="replace"), self.plain_ids(text)
        if ids and not data.startswith(self._bytes.get(ids[0], b"")):  # SentencePiece has put a space before it
            ids = self.plain_ids(f"\n{text}")[len(self.plain_ids("\n")) :]
        return ids[: self.spelt(ids, data)]

    def spelt(self, ids: list[int], data: bytes) -> int:
        """Return how many of the first tokens spell the beginning of `data`, which may leave out special ones."""
        at = 0
        for number, token in enumerate(ids):
            if (own := self._bytes.get(token)) and data.startswith(own, at):
                at += len(own)
            elif not self.is_special(token):
                return number
        return len(ids)

    def joined(self, ids: list[int]) -> bytes:
        return b"".join(self._bytes.get(token, b"") for token in ids)

    def decoded(self, ids: list[int]) -> str:
        return self.joined(ids).decode(errors="replace")

    def matching(self, pattern: re.Pattern[bytes]) -> list[int]:
        return [token for token, data in self._bytes.items() if pattern.search(data)]

    @cached_property
    def markers(self) -> list[int]:
        """The special tokens that are no text, on which a server may also end a reply."""
        return [token for token, added in self._added.items() if added.special]

    def plain_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _around(self, text: str, ids: list[int]) -> tuple[list[int], list[int]] | None:
        plain = self.plain_ids(text)
        for start in range(len(ids) - len(plain) + 1):
            if ids[start : start + len(plain)] == plain:
                return ids[:start], ids[start + len(plain) :]
        return None

    @cached_property
    def _bytes(self) -> dict[int, bytes]:
        alphabet, table = _byte_level_alphabet(), {}
        for spelling, token in self._tokenizer.get_vocab().items():
            if token in self._added:
                table[token] = spelling.encode()
            elif self._is_byte_level:
                if all(character in alphabet for character in spelling):
                    table[token] = bytes(map(alphabet.__getitem__, spelling))
            elif byte := _BYTE_TOKEN.fullmatch(spelling):
                table[token] = bytes.fromhex(byte[1])
            else:
                table[token] = spelling.replace("▁", " ").encode()
        return table

    @cached_property
    def _ids(self) -> dict[bytes, int]:
        alike = defaultdict(list)
        for token, data in self._bytes.items():
            alike[data].append(token)
        for data, tokens in alike.items():
            # SentencePiece has "<0x41>" beside "A", and uses it only for a byte that has no token of its own.
            if len(tokens) > 1:
                alike[data] = [each for each in tokens if not _BYTE_TOKEN.fullmatch(self._tokenizer.id_to_token(each))]
        return {data: tokens[0] for data, tokens in alike.items() if len(tokens) == 1}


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

    for count in range(2 * LONGEST_UNFINISHED + 1) if len(data) <= _LONGEST_JOINED else ():
        if found := list(ways(0, count)):
            return found
    return []
