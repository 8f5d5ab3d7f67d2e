"""Turning prompt IDs into text, and a token's bytes back into its ID, with the row's pinned tokenizer."""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

from parity.engines.base import Job
from parity.errors import CannotRun, brief
from parity.store.records.golden import Expected
from parity.store.workspace.pins import local_file, resolve

_FILE = "tokenizer.json"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte for which each character of a byte-level vocabulary stands."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(byte): byte for byte in printable} | {chr(256 + place): byte for place, byte in enumerate(others)}


class Vocabulary:
    def __init__(self, path: Path) -> None:
        from tokenizers import Tokenizer

        try:
            self._tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises a plain Exception
            raise CannotRun(f"cannot read {path} ({brief(error)}).") from None
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._is_byte_level = '"ByteLevel"' in json.dumps(json.loads(path.read_bytes()).get("decoder"))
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
        return text if text and self._opening + self._plain_ids(text) + self._closing == ids else None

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

    def _plain_ids(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _around(self, text: str, ids: list[int]) -> tuple[list[int], list[int]] | None:
        plain = self._plain_ids(text)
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
