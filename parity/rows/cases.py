"""The built-in cases, fitted to a model's tokenizer and context."""

import random
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from parity.engines.follow import SHARED_PREFIX, free_run
from parity.errors import BadInput
from parity.host.console import note
from parity.reference.model import Reference
from parity.schema.golden import Expected
from parity.schema.row import DEFAULT_TOKENS, Prompt, Suite
from parity.workspace.suites import with_tokens

Cases = dict[str, tuple[int, list[Prompt]]]
"""By name: the tokens to generate, and the prompts."""
Excerpt = Callable[[int, int], list[int]]
"""So many token IDs from one of several starting points."""

BOUNDARIES = (16, 32, 64, 128, 256)
LONG = 2060
_SHORT = (
    "The capital of France is",
    "Water boils at a lower temperature on a mountain because",
    "def is_prime(n):\n    if n < 2:",
    "The first ten square numbers are 1, 4, 9,",
    "Dear Ms. Okafor,\n\nThank you for your letter of",
    "SELECT name, COUNT(*) FROM orders",
    "To mend a punctured bicycle tyre, first",
    "The lighthouse keeper opened the door and saw",
    '{"city": "Lisbon", "population":',
    "Q: Why do leaves turn red in autumn?\nA:",
    "Im Winter fahren wir gern in die Berge, weil",
    "东京是日本的首都，它",
    "Зимой в деревне было очень",
    "If a train travels 120 km in 1.5 hours, its average speed is",
    "Three things to pack for a long walk:\n1.",
)
_CHAT = Prompt(messages=[{"role": "user", "content": "Explain in two sentences why the sea is salty."}])
_CHAT_ENDINGS = ("What is 2 + 2? Answer with the number alone.", "Say thank you, and nothing else.")
_TEXT_ENDINGS = (
    "Thanks for reading, and see you next",
    "Copyright 2016 The Associated Press. All rights reserved. This material may not be published, broadcast,",
    "This article was corrected on 4 May. We regret the",
    "The petition for rehearing is denied.\n\nIT IS SO",
    "  return 0;\n}\n\n#endif",
    "    </div>\n  </body>\n</html",
)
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
_CLUE = "The key to the storeroom is kept under the green teapot, and its number is 7351."
_RECALL = "\n\nAs I wrote on the first page: The key to the storeroom is kept"


def built_in(reference: Reference, tokens: int) -> Cases:
    """Return the cases that fit this model. `short` generates `tokens` tokens, and the others as few as they need."""
    excerpt, room = _excerpts(reference), reference.context or 2 * LONG
    cases: Cases = {"short": (tokens, _short(reference, excerpt, tokens))}
    if crossing := [length for length in BOUNDARIES if length + 6 <= room]:
        # Most start six tokens short of a boundary. One more ends its prefill exactly on the first.
        lengths = sorted([length - 6 for length in crossing] + [16] * (room >= 28))
        prompts = [Prompt(ids=excerpt(at, n), batch="near" if n < 64 else "far") for at, n in enumerate(lengths)]
        cases["kv-boundary"] = (12, prompts)
    if room >= LONG + 12:
        cases["long"] = (12, [Prompt(ids=_long(reference, excerpt))])
    if room >= 80:
        cases["isolation"] = (8, _isolation(excerpt))
    return cases


def built_in_suite(reference: Reference) -> Suite:
    """Return the built-in cases at their usual length, with each prompt's `tokens` filled in."""
    return {
        name: with_tokens(prompts, tokens) for name, (tokens, prompts) in built_in(reference, DEFAULT_TOKENS).items()
    }


def short_prompts(reference: Reference, tokens: int) -> list[Prompt]:
    """Return sixteen short prompts without decoding any. The last is one after which most models soon stop."""
    prompts, endings = _short_and_endings(reference, _excerpts(reference), tokens)
    return prompts + [prompt for prompt, _ in _usable(reference, endings, tokens)[:1]]


def _short(reference: Reference, excerpt: Excerpt, tokens: int) -> list[Prompt]:
    prompts, endings = _short_and_endings(reference, excerpt, tokens)
    return prompts + _ending_early(reference, endings, tokens) if endings else prompts


def _short_and_endings(reference: Reference, excerpt: Excerpt, tokens: int) -> tuple[list[Prompt], list[Prompt]]:
    """Return the short prompts, and candidates for a prompt that makes the model stop early."""
    if reference.tokenizer is None:
        return [Prompt(ids=excerpt(20 + at, 4 + at % 9)) for at in range(16)], []
    prompts, endings = [Prompt(text=text) for text in _SHORT], [Prompt(text=text) for text in _TEXT_ENDINGS]
    if reference.tokenizer.chat_template:
        prompts[-1] = _CHAT
        endings[:0] = [Prompt(messages=[{"role": "user", "content": text}]) for text in _CHAT_ENDINGS]
    # If none is usable, capture says why.
    return [prompt for prompt, _ in _usable(reference, prompts, tokens)] or prompts[:1], endings


def _usable(reference: Reference, prompts: list[Prompt], tokens: int) -> list[tuple[Prompt, Expected]]:
    """Return the prompts that fit the model's context and that its chat template accepts, each with its IDs."""
    usable = []
    for prompt in prompts:
        with suppress(BadInput):
            usable.append((prompt, reference.encode("short", replace(prompt, tokens=tokens), "case short")))
    return usable


def _ending_early(reference: Reference, candidates: list[Prompt], tokens: int) -> list[Prompt]:
    """Return a prompt for each end token that the model soon reaches, since an engine may honour only some."""
    usable = _usable(reference, candidates, tokens)
    if reference.model is None:
        return [prompt for prompt, _ in usable[:2]]
    trace = free_run(reference, [encoded for _, encoded in usable], range(len(usable)), "choosing prompts")
    by_end_token: dict[int, Prompt] = {}
    for index, output in trace.outputs.items():
        if len(output.ids) < tokens:
            by_end_token.setdefault(output.ids[-1], usable[index][0])
    if not by_end_token:
        note(
            "warning: no built-in prompt makes this model stop early. Add one that does, to test an engine's stopping."
        )
    return list(by_end_token.values()) or [prompt for prompt, _ in usable[:1]]


def _long(reference: Reference, excerpt: Excerpt) -> list[int]:
    """Return a long prompt that ends by asking for its first line, so that attention over all of it matters."""
    if reference.tokenizer is None:
        return excerpt(0, LONG)
    clue, recall = _encode(reference, _CLUE + " "), _encode(reference, _RECALL, opening=False)
    return clue + excerpt(0, LONG)[len(clue) + len(recall) :] + recall


def _isolation(excerpt: Excerpt) -> list[Prompt]:
    """Return one prompt in four settings: alone, in an uneven batch, after another, and sharing a prefix.

    It fills two cache blocks of 16, so that a prefix cache can take effect. No decoding here reaches a multiple of 16,
    which keeps a fault at a block boundary from looking like one between requests.
    """
    same = excerpt(10, 37)
    settings = {
        "alone": [same],
        "uneven": [excerpt(11, 5), same, excerpt(12, 70)],
        "before": [excerpt(13, 66)],
        "after": [same],
        f"{SHARED_PREFIX}-1": [same[:34] + excerpt(14, 10)[4:]],
        f"{SHARED_PREFIX}-2": [same, same[:34] + excerpt(15, 9)[4:]],
    }
    return [Prompt(ids=ids, batch=label) for label, prompts in settings.items() for ids in prompts]


def _excerpts(reference: Reference) -> Excerpt:
    def of_random_ids(start: int, length: int) -> list[int]:
        draw = random.Random(start)
        return [int(draw.random() * reference.vocab_size) for _ in range(length)]

    def of_logbook(start: int, length: int) -> list[int]:
        days = range(1 + 3 * start, 3 + 3 * start + length // 8)
        ids = _encode(reference, " ".join(map(_entry, days)))[:length]
        # A toy tokenizer may know none of these words.
        return ids if len(ids) == length and len(set(ids)) >= min(length // 2, 12) else of_random_ids(start, length)

    return of_random_ids if reference.tokenizer is None else of_logbook


def _entry(day: int) -> str:
    deed = _DEEDS[day % len(_DEEDS)].format(n=day * 37 % 89 + 2)
    return f"On day {day} we went to {_PLACES[day % len(_PLACES)]} and {deed}."


def _encode(reference: Reference, text: str, *, opening: bool = True) -> list[int]:
    ids = reference.tokenizer(text, add_special_tokens=opening)["input_ids"]
    return [token for token in ids if token < reference.vocab_size]
