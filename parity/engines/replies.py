"""Reading an external engine's JSON. A malformed reply is a failure of that engine."""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from parity.errors import EngineFailure
from parity.store.host.words import quoted
from parity.store.records.changes import first_difference
from parity.store.records.trace import Output, Request

T = TypeVar("T")
Scored = Sequence[tuple[int, float | None]]
"""One position's candidates. Many JSON writers turn NaN into null."""

_MOST_SHOWN = 160
_PRINTF_NON_FINITE = re.compile(rb"[\[,:]\s*[-+]?(nan|inf)(\(ind\))?\s*[\],}]", re.IGNORECASE)


def size_limit(requests: list[Request], top_k: int) -> int:
    """Return the most bytes that a reply to these requests may have, which is many times what a valid one needs."""
    return (8 << 20) + sum(32 * len(each.ids) + 1024 * (top_k + 1) * each.max_new_tokens for each in requests)


def excerpt(data: bytes | str, length: int = 120) -> str:
    """Return the start of some text as one printable line."""
    text = data if isinstance(data, str) else data[: 8 * length].decode(errors="replace")
    text = " ".join(text[: 8 * length].split()).encode(errors="replace").decode()
    return text if len(text) <= length else text[:length] + "..."


def parse_reply(data: bytes, kind: type[T], hint: str = "") -> T:
    """Parse JSON into the type `kind`. Python's own parser is used, since it reads NaN and Infinity."""
    try:
        value = json.loads(data.decode("utf-8-sig", errors="replace"))
    except (ValueError, RecursionError):
        if found := _PRINTF_NON_FINITE.search(data):
            raise EngineFailure("non-finite", f"the reply holds a non-finite number, {found[1].decode()}") from None
        raise EngineFailure("malformed", f"the reply is not JSON: '{excerpt(data)}'{hint}") from None
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError, OverflowError) as error:
        raise EngineFailure("malformed", f"the reply is malformed ({error}): '{excerpt(data)}'") from None


def output_of(ids: list[int], logprobs: Sequence[Scored] | None, top_k: int) -> Output:
    """Return an Output from a reply's IDs and log-probabilities, or raise EngineFailure if they do not fit one."""
    if logprobs and len(logprobs) != len(ids):
        raise EngineFailure("malformed", f"an output has {len(ids)} IDs, but log-probabilities for {len(logprobs)}")
    listed = [token for candidates in logprobs or () for token, _ in candidates]
    # The arrays cannot hold these. Any other bad ID is judged, at its position.
    outside = [token for token in ids if abs(token) >= 2**31] + [token for token in listed if not 0 <= token < 2**31]
    if outside:
        raise EngineFailure("bad-id", f"ID {excerpt(str(outside[0]), 24)} is outside any vocabulary")
    known = [[(token, math.nan if value is None else value) for token, value in each] for each in logprobs or ()]
    return Output.of(ids, known, top_k)


def prompt_difference(expected: list[int], found: list[int], decode: Callable[[list[int]], str]) -> str:
    """Return how an engine's prompt differs from the right one, as the end of a sentence about that engine."""

    def shown(ids: list[int]) -> str:
        text = decode(ids)
        return quoted(text if len(text) <= _MOST_SHOWN else f"{text[: _MOST_SHOWN - 40]} ... {text[-35:]}")

    start = first_difference(expected, found)
    end = min(first_difference(expected[::-1], found[::-1]), len(expected) - start, len(found) - start)
    right, wrong = expected[start : len(expected) - end], found[start : len(found) - end]
    place = f"after {shown(expected[max(start - 6, 0) : start])}" if end else "at the end"
    if not start or (not right and found[len(wrong) :] == expected) or (not wrong and expected[len(right) :] == found):
        place = "at the start"
        right, wrong = (right, wrong) if not start else (expected[: len(right)], found[: len(wrong)])
    if not (right and wrong):
        return f"{'adds' if wrong else 'drops'} {shown(wrong or right)} {place}"
    texts = decode(right), decode(wrong)
    if texts[0] != texts[1] and len({unicodedata.normalize("NFC", each) for each in texts}) == 1:  # they look alike
        own, other = (json.dumps(each[:_MOST_SHOWN]) for each in texts)
        return f"has {other} {place}, where the model has {own}"
    if texts[0] != texts[1]:
        return f"has {shown(wrong)} {place}, where the model has {shown(right)}"
    own, other = (" ".join(shown([token]) for token in each[:5]) for each in (right, wrong))
    return f"splits the text {place} into {other}, where the model's tokenizer has {own}"


def storable(facts: dict[str, Any]) -> dict[str, Any]:
    """Return an engine's runtime facts as small, strict JSON that a receipt can hold."""
    try:
        data = msgspec.json.encode(facts)
        if len(data) <= 16 << 10 and data.count(b"[") + data.count(b"{") <= 128:
            return msgspec.json.decode(data, type=dict[str, Any])
    except (ValueError, RecursionError):
        pass
    raise EngineFailure("malformed", "the engine's `runtime` must be under 16 KB of shallow, valid JSON")
