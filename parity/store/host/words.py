"""Small pieces of wording that every report shares."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def token(number: int | None, text: str | None) -> str:
    """Return a token's ID with its text, such as `314 " is"`."""
    if number is None:
        return "the end of the output"
    return str(number) if text is None else f"{number} {quoted(text)}"


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listed(names: Sequence[str], most: int = 3) -> str:
    """Return the first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def age(created: str) -> str:
    """Return how long ago an ISO 8601 time was, such as "3 hours ago"."""
    seconds = (datetime.now(UTC) - datetime.fromisoformat(created).astimezone(UTC)).total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{count(int(seconds // length), unit)} ago"
    return "just now"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Return the rows as lines, with their columns aligned."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def indented(text: str, indent: str = "  ") -> list[str]:
    """Indent every line of somebody else's text, so that none can be mistaken for one of parity's own."""
    return [indent + line for line in text.split("\n")]
