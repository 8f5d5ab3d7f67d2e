"""The text that built-in prompts are cut from, as token IDs."""

import random
from collections.abc import Callable

from parity.reference.model import Reference

Excerpt = Callable[[int, int], list[int]]
"""So many token IDs from one of several starting points."""

_PERIOD = 44
"""Almost exactly seven turns of RoPE's fastest pair, which turns by one radian a token."""
_PLACES = (
    "the harbour",
    "the old mill",
    "the north field",
    "the market",
    "the ferry landing",
    "the school",
    "the quarry",
)
_DEEDS = (
    "counted {n} crates of apples",
    "found that the river had risen by {n} centimetres",
    "waited {n} minutes for a cart that never came",
    "paid {n} coins for rope and lamp oil",
    "measured a wall of {n} paces",
)


def excerpts(reference: Reference) -> Excerpt:
    def of_random_ids(start: int, length: int) -> list[int]:
        draw = random.Random(start)
        return [int(draw.random() * reference.vocab_size) for _ in range(length)]

    def of_logbook(start: int, length: int) -> list[int]:
        days = range(1 + 3 * start, 3 + 3 * start + length // 8)
        ids = encode(reference, " ".join(map(_entry, days)))[:length]
        # A toy tokenizer may know none of these words.
        return ids if len(ids) == length and len(set(ids)) >= min(length // 2, 12) else of_random_ids(start, length)

    return of_random_ids if reference.tokenizer is None else of_logbook


def periodic(excerpt: Excerpt, length: int) -> list[int]:
    """Return one passage over and over.

    In other text, the effects of a wrong position on thousands of keys cancel out. Here they add up, because RoPE
    turns every copy of a token alike.
    """
    opening, *passage = excerpt(16, 1 + _PERIOD)
    return [opening, *(passage[at % _PERIOD] for at in range(length - 1))]


def _entry(day: int) -> str:
    deed = _DEEDS[day % len(_DEEDS)].format(n=day * 37 % 89 + 2)
    return f"On day {day} we went to {_PLACES[day % len(_PLACES)]} and {deed}."


def encode(reference: Reference, text: str, *, opening: bool = True) -> list[int]:
    ids = reference.tokenizer(text, add_special_tokens=opening)["input_ids"]
    return [token for token in ids if token < reference.vocab_size]
