"""The built-in cases, fitted to a model's tokenizer and context."""

import random
from collections.abc import Callable
from itertools import cycle

from parity.engines.follow import SHARED_PREFIX, free_run
from parity.engines.hf.reference import Reference
from parity.host.console import note
from parity.schema.row import Prompt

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
_PLACES = ("the harbour", "the old mill", "the north field", "the market", "the ferry landing", "the school", "the quarry")
_DEEDS = (
    "counted {n} crates of apples",
    "found that the river had risen by {n} centimetres",
    "waited {n} minutes for a cart that never came",
    "paid {n} coins for rope and lamp oil",
    "measured a wall of {n} paces",
)


def built_in(reference: Reference, tokens: int) -> Cases:
    excerpt, room = _excerpts(reference), reference.context or 2 * LONG
    crossing = [length for length in BOUNDARIES if length + 6 <= room]
    cases: Cases = {"short": (tokens, _short(reference, excerpt, tokens))}
    if crossing:
        # Most start six tokens short of a boundary. One more ends its prefill exactly on the first.
        lengths = sorted([length - 6 for length in crossing] + [16] * (room >= 28))
        prompts = [Prompt(ids=excerpt(at, n), batch="near" if n < 64 else "far") for at, n in enumerate(lengths)]
        cases["kv-boundary"] = (12, prompts)
    if room >= LONG + 12:
        cases["long"] = (12, [Prompt(ids=excerpt(0, LONG))])
    if room >= 80:
        cases["isolation"] = (8, _isolation(excerpt))
    return cases


def _short(reference: Reference, excerpt: Excerpt, tokens: int) -> list[Prompt]:
    if reference.tokenizer is None:
        return [Prompt(ids=excerpt(20 + at, 4 + at % 9)) for at in range(16)]
    prompts, endings = [Prompt(text=text) for text in _SHORT], [Prompt(text=text) for text in _TEXT_ENDINGS]
    if reference.tokenizer.chat_template:
        prompts[-1] = _CHAT
        endings[:0] = [Prompt(messages=[{"role": "user", "content": text}]) for text in _CHAT_ENDINGS]
    return _fitting(reference, prompts, tokens) + _ending_early(reference, _fitting(reference, endings, tokens), tokens)


def _fitting(reference: Reference, prompts: list[Prompt], tokens: int) -> list[Prompt]:
    """A tiny context loses the longer prompts. If it loses all, capture says why."""
    lengths = [len(reference.tokenizer(prompt.text or str(prompt.messages))["input_ids"]) for prompt in prompts]
    room = (reference.context or 2 * LONG) - tokens
    return [prompt for prompt, length in zip(prompts, lengths, strict=True) if 0 < length <= room] or prompts[:1]


def _ending_early(reference: Reference, candidates: list[Prompt], tokens: int) -> list[Prompt]:
    """The first candidate after which this model soon stops, so that an engine's stopping is tested too."""
    tried = [reference.encode("short", Prompt(each.text, None, each.messages, tokens), "case short") for each in candidates]
    outputs = free_run(reference, tried, range(len(tried)), "choosing prompts").outputs
    for index, output in outputs.items():
        if len(output.ids) < tokens:
            return [candidates[index]]
    note("warning: no built-in prompt makes this model stop early. Add one that does, to test an engine's stopping.")
    return candidates[:1]


def _isolation(excerpt: Excerpt) -> list[Prompt]:
    """One prompt in four settings. It fills two cache blocks of 16, so that a prefix cache can take effect."""
    same = excerpt(10, 37)
    settings = {
        "alone": [same],
        "uneven": [excerpt(11, 5), same, excerpt(12, 70)],
        "before": [excerpt(13, 61)],
        "after": [same],
        f"{SHARED_PREFIX}-1": [same[:34] + excerpt(14, 9)],
        f"{SHARED_PREFIX}-2": [same, same[:34] + excerpt(15, 5)],
    }
    return [Prompt(ids=ids, batch=label) for label, prompts in settings.items() for ids in prompts]


def _excerpts(reference: Reference) -> Excerpt:
    def of_random_ids(start: int, length: int) -> list[int]:
        draw = random.Random(start)
        return [int(draw.random() * reference.vocab_size) for _ in range(length)]

    def of_logbook(start: int, length: int) -> list[int]:
        days = zip(range(1 + 3 * start, 3 * start + length), cycle(_PLACES[start % 7 :] + _PLACES[: start % 7]))
        lines = (f"On day {day} we went to {place} and {_DEEDS[day % 5].format(n=day * 37 % 89 + 2)}." for day, place in days)
        return list(reference.tokenizer(" ".join(lines))["input_ids"][:length]) or of_random_ids(start, length)

    return of_random_ids if reference.tokenizer is None else of_logbook
