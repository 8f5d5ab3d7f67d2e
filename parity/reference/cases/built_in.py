"""The built-in cases, fitted to a model's tokenizer and context, and those that cross its edges."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from parity.engines.follow import SHARED_PREFIX, free_run
from parity.errors import BadInput, unknown
from parity.reference.cases.texts import Excerpt, encode, excerpts, periodic
from parity.reference.edges import edges_of
from parity.reference.model import Reference
from parity.store.host.console import note
from parity.store.records import edges
from parity.store.records.edges import ATTENTION_CHUNK, ATTENTION_TEMPERATURE, ROPE_SWITCH, Edge, unreached
from parity.store.records.golden import Expected
from parity.store.records.row import DEFAULT_TOKENS, Prompt, Suite
from parity.store.workspace.suites import with_tokens

Cases = dict[str, tuple[int, list[Prompt]]]
"""By name: the tokens to generate, and the prompts."""
_Maker = Callable[[], list[Prompt]]

BASIC = ("short", "kv-boundary", "long", "isolation")
BOUNDARIES = (16, 32, 64, 128, 256)
LONG = 2060
DEFAULT_MAX_LENGTH = 8704
"""Enough to cross an edge at 8,192 tokens."""
_SPREAD = (506, 515, 771, 1027, 1539)
_LONG_IN_BATCH = 2100
_CACHE_BLOCK = 64
"""A prefix cache's blocks have this many tokens, or a number that divides it."""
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
_CLUE = "The key to the storeroom is kept under the green teapot, and its number is 7351."
_RECALL = "\n\nAs I wrote on the first page: The key to the storeroom is kept"
EDGE_TOKENS = 12
_BEFORE, _PAST = 6, 3
"""Decoding crosses an edge if the prompt is this much shorter, and prefill does if it is this much longer."""
_FIRST_LONG_CHUNK = 4096
_LEAST_OVERHANG, _MOST_OVERHANG = 24, 480
"""How far a prompt is longer than the window: a sixteenth of the window, within these bounds."""
_NEEDLE_TOKENS, _MOST_NEEDLE_PROMPTS = 2200, 4
"""A short window gets several prompts with needles, of about this many tokens in all."""
_ROOM = 512
"""Every prompt of an edge's case, with its output, ends within this many tokens of the edge."""
_CANDIDATES = 512


@dataclass(frozen=True, slots=True)
class CaseChoice:
    """Which of the built-in cases a row is to have."""

    only: Collection[str] = ()
    """Their names. The default is all that fit."""
    max_length: int | None = None
    """The most tokens in a prompt and its output together. If it is given, longer prefill chunks are crossed too."""


_ALL = CaseChoice()


def built_in(reference: Reference, tokens: int, choice: CaseChoice = _ALL) -> Cases:
    """Return the cases that fit this model. `short` generates `tokens` tokens, and the others as few as they need."""
    makers = _makers(reference, tokens, choice.max_length)
    for name in choice.only:
        if name not in makers:
            raise unknown("built-in case", name, makers)
    switches = [edge.length for edge in edges_of(reference.checkpoint.config) if edge.kind == ROPE_SWITCH]
    cases = {}
    for name, (count, make) in makers.items():
        if (name in choice.only or not choice.only) and (prompts := _apart_at(switches, make(), count)):
            cases[name] = (count, prompts)
    return cases


def built_in_names(reference: Reference, max_length: int | None) -> list[str]:
    """Return the names of the cases that fit this model, without choosing their prompts."""
    return list(_makers(reference, DEFAULT_TOKENS, max_length))


def _makers(reference: Reference, tokens: int, max_length: int | None) -> dict[str, tuple[int, _Maker]]:
    excerpt, room = excerpts(reference), min(reference.context or math.inf, max_length or DEFAULT_MAX_LENGTH)
    makers: dict[str, tuple[int, _Maker]] = {"short": (tokens, partial(_short, reference, excerpt, tokens))}
    if room >= BOUNDARIES[0] + 6:
        makers["kv-boundary"] = (12, partial(_kv_boundary, excerpt, room))
    if room >= LONG + DEFAULT_TOKENS:
        makers["long"] = (DEFAULT_TOKENS, lambda: [Prompt(ids=_long(reference, excerpt))])
    if room >= 80:
        makers["isolation"] = (8, partial(_isolation, excerpt))
    if room >= 3 * _CACHE_BLOCK + 16:
        makers["prefix-cache"] = (8, partial(_prefix_cache, excerpt))
    if lengths := [length for length in _SPREAD if length + 12 <= room]:
        makers["prefill-chunks"] = (12, partial(_spread, excerpt, lengths))
    if room >= _LONG_IN_BATCH + 12:
        makers["long-batch"] = (12, partial(_long_batch, excerpt))
    edges = [edge for edge in edges_of(reference.checkpoint.config) if _needed_length(edge) <= room]
    for edge in _with_own_case([*edges, *_prefill_chunks(edges, room, is_asked_for=bool(max_length))]):
        makers[edge.case] = (EDGE_TOKENS, partial(_across, edge, reference, excerpt, int(room)))
    return makers


def _with_own_case(edges: list[Edge]) -> list[Edge]:
    """Return the edges, shortest first, less a step in temperature that falls on the end of an attention chunk."""
    covered = {Edge(ATTENTION_TEMPERATURE, edge.length) for edge in edges if edge.kind == ATTENTION_CHUNK}
    return sorted((edge for edge in edges if edge not in covered), key=lambda edge: edge.length)


def built_in_suite(reference: Reference) -> Suite:
    """Return the four basic cases, or those of them that fit, with each prompt's `tokens` filled in."""
    choice = CaseChoice([name for name in built_in_names(reference, None) if name in BASIC])
    cases = built_in(reference, DEFAULT_TOKENS, choice)
    return {name: with_tokens(prompts, tokens) for name, (tokens, prompts) in cases.items()}


def short_prompts(reference: Reference, tokens: int) -> list[Prompt]:
    """Return sixteen short prompts without decoding any. The last is one after which most models soon stop."""
    prompts, endings = _short_and_endings(reference, excerpts(reference), tokens)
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


def _kv_boundary(excerpt: Excerpt, room: float) -> list[Prompt]:
    """Most prompts start six tokens short of a boundary. One more ends its prefill exactly on the first."""
    lengths = sorted([length - 6 for length in BOUNDARIES if length + 6 <= room] + [16] * (room >= 28))
    return [Prompt(ids=excerpt(at, n), batch="near" if n < 64 else "far") for at, n in enumerate(lengths)]


def _long(reference: Reference, excerpt: Excerpt) -> list[int]:
    """Return a long prompt that ends by asking for its first line, so that attention over all of it matters."""
    if reference.tokenizer is None:
        return excerpt(0, LONG)
    clue, recall = encode(reference, _CLUE + " "), encode(reference, _RECALL, opening=False)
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


def _prefix_cache(excerpt: Excerpt) -> list[Prompt]:
    """Return two prompts that fill a prefix cache, and two that have the same blocks after another prefix."""
    a, b = excerpt(17, _CACHE_BLOCK), excerpt(60, _CACHE_BLOCK)
    x, y = (excerpt(start, 4 + _CACHE_BLOCK)[4:] for start in (30, 45))
    prompts = [a + x, b + y, b + x, a + y + x]
    return [
        Prompt(ids=ids + excerpt(70 + at, 7)[4:], batch=f"{SHARED_PREFIX}-{at + 1}") for at, ids in enumerate(prompts)
    ]


def _spread(excerpt: Excerpt, lengths: list[int]) -> list[Prompt]:
    """Return beginnings of one text. Most end three tokens into a chunk, where the chunk before still matters much."""
    text = excerpt(0, max(lengths))
    return [Prompt(ids=text[:length], batch=f"about-{round(length / 256) * 256}") for length in lengths]


def _long_batch(excerpt: Excerpt) -> list[Prompt]:
    return [Prompt(ids=periodic(excerpt, _LONG_IN_BATCH)), Prompt(ids=excerpt(18, 21))]


def _needed_length(edge: Edge) -> int:
    """Return the least context in which an edge gets a case."""
    return edge.length + _PAST + EDGE_TOKENS


def how_to_reach(row: str, edge: Edge) -> str:
    """Return the command that gives a row a case for an edge, with room for all of its prompts."""
    return f"parity cases {row} --adopt --max-length {edge.length + _ROOM}"


def warn_of_unreached(row: str, reference: Reference, prompts: list[Expected]) -> None:
    lengths = [len(each.prompt_ids) + each.tokens - 1 for each in prompts]
    for edge in unreached(edges_of(reference.checkpoint.config), lengths):
        note(f"warning: no prompt reaches {edge}. To test it: {how_to_reach(row, edge)}")


def _prefill_chunks(own: Collection[Edge], room: float, *, is_asked_for: bool) -> list[Edge]:
    """Return the longer chunk sizes to cross: those up to the model's last edge, or all that fit if asked for."""
    taken = {edge.length for edge in own}
    longest = room if is_asked_for else max(taken, default=0)
    sizes = (_FIRST_LONG_CHUNK << doubling for doubling in range(int(longest // _FIRST_LONG_CHUNK).bit_length()))
    chunks = (Edge(edges.PREFILL_CHUNK, size) for size in sizes if size not in taken)
    return [chunk for chunk in chunks if _needed_length(chunk) <= room]


def _across(edge: Edge, reference: Reference, excerpt: Excerpt, room: int) -> list[Prompt]:
    """Return the prompts of an edge's case. Each is sent alone, since padding would move the edge."""
    length = edge.length
    match edge.kind:
        case edges.SLIDING_WINDOW:
            prompts = _across_window(reference, excerpt, length, room)
        case edges.ATTENTION_CHUNK:
            text = excerpt(0, length + _PAST)
            prompts = [text[: max(length - _BEFORE, 1)], text]
        case edges.ROPE_SWITCH:
            text = periodic(excerpt, length + 1)
            prompts = [text[: max(length - EDGE_TOKENS, 1)], text]
        case edges.ROPE_SCALING | edges.ATTENTION_TEMPERATURE:
            prompts = [periodic(excerpt, length + _PAST)]
        case edges.STATE_CHUNK:
            # The first is shorter than the convolution in front of the state.
            sizes = [size for size in (2, length, length + 1, 2 * length + _PAST) if size + EDGE_TOKENS <= room]
            prompts = [excerpt(80 + at, size) for at, size in enumerate(sizes)]
        case edges.SPARSE_ATTENTION:
            prompts = [excerpt(0, min(length + _MOST_OVERHANG, room - EDGE_TOKENS))]
        case _:
            prompts = [excerpt(0, length + _PAST)]
    return [Prompt(ids=ids, batch=f"alone-{number}") for number, ids in enumerate(prompts, 1)]


def _apart_at(switches: Collection[int], prompts: list[Prompt], tokens: int) -> list[Prompt]:
    """Keep each prompt, and each batch, on one side of the lengths at which RoPE changes its factors.

    Correct engines differ in what they do with the keys that were cached before such a switch.
    """
    for switch in switches:
        prompts = [
            replace(each, batch=f"{each.batch or 'all'}-past-{switch}") if len(each.ids or ()) > switch else each
            for each in prompts
            if not (each.ids and len(each.ids) <= switch < len(each.ids) + tokens - 1)
        ]
    return prompts


def _across_window(reference: Reference, excerpt: Excerpt, window: int, room: int) -> list[list[int]]:
    """Return a prompt whose decoding fills the window, and some whose beginning has already left it.

    That beginning repeats three tokens, which shows plainly in an engine that still attends to them.
    """
    overhang = min(max(window // 16, _LEAST_OVERHANG), _MOST_OVERHANG, room - EDGE_TOKENS - window)
    count, texts = min(max(_NEEDLE_TOKENS // window, 1), _MOST_NEEDLE_PROMPTS), []
    for number in range(count):
        text = excerpt(90 + 7 * number, window + overhang + _PAST)
        texts.append([text[0], *(text[1 + at % 3] for at in range(overhang - 1)), *text[-window:]])
    if reference.model is not None:
        _add_needles(reference, window, texts)
    return [texts[0][: max(window - _BEFORE, 1)], *texts]


def _add_needles(reference: Reference, window: int, texts: list[list[int]]) -> None:
    """Put tokens that draw attention on both sides of the window's end, as seen from every other judged position."""
    from parity.reference.cases.needles import find_needles

    special = {*reference.job.eos_ids, *(reference.tokenizer.all_special_ids if reference.tokenizer else ())}
    size = min(reference.vocab_size, len(reference.tokenizer)) if reference.tokenizer else reference.vocab_size
    candidates = [token for token in range(0, size, -(-size // _CANDIDATES)) if token not in special]
    found = find_needles(reference.model, window, texts[0], candidates, candidates)
    queries = sorted(found, key=lambda query: -found[query].strength)
    for text, query in zip(texts, queries, strict=False):
        text[-1], text[-1 - window], text[-window] = query, found[query].outside, found[query].inside
        # The later queries are the model's own tokens. Needles seldom change them, but are wasted from there on if so.
        prompt = reference.encode("", Prompt(ids=text, tokens=EDGE_TOKENS), "a window's case")
        output = free_run(reference, [prompt], [0], "choosing prompts").outputs.get(0)
        later = output.ids[1 : min(EDGE_TOKENS, window) - 2 : 2] if output else []
        needles = find_needles(reference.model, window, text, later, candidates) if later else {}
        for number, token in enumerate(later, 1):
            at = len(text) - 1 - window + 2 * number
            text[at : at + 2] = needles[token].outside, needles[token].inside
