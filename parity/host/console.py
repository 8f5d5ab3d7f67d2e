"""Progress on stderr, and the escaping that keeps a model's text from driving the terminal."""

import re
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# A CI runner obeys a line that starts with "::", and "##[" anywhere.
_RUNNER_COMMAND = re.compile(r"(?m)^(\s*:)(?=:)|(##)(?=\[)")


def escaped(text: str) -> str:
    """With control characters spelt out, and all that XML forbids."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def printable(text: str) -> str:
    return _RUNNER_COMMAND.sub(lambda match: match[0] + "\\", escaped(text))


def note(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def progress(items: Sequence[T], label: str, every: float = 3.0) -> Iterator[T]:
    """Yield `items`, saying how far it has come once the work proves slow."""
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last >= every:
            note(f"{label}: {done} of {len(items)}")
            last = time.monotonic()
        yield item
