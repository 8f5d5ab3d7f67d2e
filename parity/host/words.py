"""Small pieces of wording that every report shares."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def token(number: int | None, text: str | None) -> str:
    if number is None:
        return "the end of the output"
    return str(number) if text is None else f"{number} {quoted(text)}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def age(created: str) -> str:
    seconds = (datetime.now(UTC) - datetime.fromisoformat(created).astimezone(UTC)).total_seconds()
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= length:
            return f"{count(int(seconds // length), unit)} ago"
    return "just now"


def table(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def indented(text: str, indent: str = "  ") -> list[str]:
    """Every line of somebody else's text is set in, so that none can pass for one of ours."""
    return [indent + line for line in text.split("\n")]
