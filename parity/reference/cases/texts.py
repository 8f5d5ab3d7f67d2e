"""The texts that built-in prompts are made of: a logbook to cut token IDs from, and many open-ended prompts.

An engine that gives only IDs shows its error only where two tokens are nearly tied. A long greedy text soon repeats
itself and has few ties, so many prompts tell more than a few long outputs.
"""

import math
import random
from collections.abc import Callable, Iterator
from itertools import count, islice

from parity.reference.model import Reference
from parity.store.records.row import DEFAULT_TOKENS, Prompt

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
ENOUGH_TOKENS = 4096
"""About how many generated tokens it takes to see a small fault in bfloat16 from IDs alone."""

_WORDS = {
    "who": "a retired sailor|my neighbour|the new teacher|two students|an old farmer|the mayor|a young doctor|"
    "our guide|the night porter|a street musician|her grandfather|the baker's son|a tired engineer|the twins|"
    "a French painter|the last customer",
    "where": "in Nairobi|near the harbour|on the night train|behind the museum|in a mountain village|at the airport|"
    "under the bridge|in northern Chile|at the county fair|on a small island|in the basement|outside Kyoto|"
    "along the canal|in the desert|at the hospital|on the roof",
    "thing": "a broken radio|three wooden boxes|a map of the coast|a jar of honey|an unsigned letter|a red bicycle|"
    "some old coins|a stray dog|a bag of seeds|a borrowed violin|a brass key|a pile of newspapers|a leaking boat|"
    "an empty notebook|a box of matches|a telescope",
    "topic": "beekeeping|volcanoes|medieval trade|jazz|sleep|public transport|chess|coral reefs|inflation|"
    "bread making|compilers|bird migration|glass|vaccines|football|the printing press",
}
_CHOICES = {name: words.split("|") for name, words in _WORDS.items()} | {"n": [str(n) for n in range(10, 100)]}
_FORMS = (
    "Last spring {who} found {thing} {where}, and",
    '"I never wanted {thing}," said {who} {where}. "',
    "{n} surprising facts about {topic}, as told by {who}:",
    "The film follows {who} who trades {thing} {where} for",
    "Diary, day {n}. Met {who} {where}. We talked about {topic}, then",
    "For sale {where}: {thing}, {n} years old, with",
    "Police {where} said on Monday that {who} had taken {thing} to",
    "What {topic} and {thing} have in common, according to {who}, is",
    "A poem about {thing} {where}, by {who}:\n\n",
    "Review, {n} out of 100: this book on {topic} by {who} is full of",
    "Dear Sam, I am {where} with {who} and {thing}. Yesterday",
    "In 18{n}, the study of {topic} {where} changed when",
    "Nobody {where} knew why {who} kept {thing}. Some said",
    "Things to bring for a talk on {topic} {where}: {thing},",
    "# Notes on {topic}, for {who}\n# Step {n}:",
    "After {n} days {where}, {who} gave up {topic} and began",
)


def excerpts(reference: Reference) -> Excerpt:
    def of_random_ids(start: int, length: int) -> list[int]:
        draw = random.Random(start)
        return [int(draw.random() * reference.vocab_size) for _ in range(length)]

    def of_logbook(start: int, length: int) -> list[int]:
        days = range(1 + 3 * start, 3 + 3 * start + length // 8)
        ids = encode(reference, " ".join(map(log_entry, days)))[:length]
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


def log_entry(day: int) -> str:
    deed = _DEEDS[day % len(_DEEDS)].format(n=day * 37 % 89 + 2)
    return f"On day {day} we went to {_PLACES[day % len(_PLACES)]} and {deed}."


def encode(reference: Reference, text: str, *, opening: bool = True) -> list[int]:
    ids = reference.tokenizer(text, add_special_tokens=opening)["input_ids"]
    return [token for token in ids if token < reference.vocab_size]


def varied(reference: Reference, total: int = ENOUGH_TOKENS, tokens: int = DEFAULT_TOKENS) -> list[Prompt]:
    """Return enough different prompts to generate `total` tokens, at `tokens` each. The reference has been started."""
    wanted = math.ceil(total / tokens)
    if reference.tokenizer is not None:
        return [Prompt(text=text) for text in islice(varied_texts(), wanted)]
    draw = random.Random(0)
    return [Prompt(ids=[int(draw.random() * reference.vocab_size) for _ in range(12)]) for _ in range(wanted)]


def varied_texts(seed: int = 0) -> Iterator[str]:
    """Yield different prompts without end, the same ones on every machine."""
    draw, seen = random.Random(seed), set[str]()
    for number in count():
        if (text := drawn_text(draw, number)) not in seen:
            seen.add(text)
            yield text


def drawn_text(draw: random.Random, form: int) -> str:
    """Return the beginning of a text in one of several forms, which may be any number."""
    words = {name: each[int(draw.random() * len(each))] for name, each in _CHOICES.items()}
    return _FORMS[form % len(_FORMS)].format(**words)
