"""The prompts that cross one of a model's edges."""

from collections.abc import Collection

from msgspec.structs import replace

from parity.engines.follow import free_run
from parity.reference.cases.texts import Excerpt, periodic
from parity.reference.edges import edges_of
from parity.reference.model import Reference
from parity.store.host.console import note
from parity.store.records import edges
from parity.store.records.edges import Edge, unreached
from parity.store.records.golden import Expected
from parity.store.records.row import Prompt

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


def needed_length(edge: Edge) -> int:
    """Return the least context in which an edge gets a case."""
    return edge.length + _PAST + EDGE_TOKENS


def how_to_reach(row: str, edge: Edge) -> str:
    """Return the command that gives a row a case for an edge, with room for all of its prompts."""
    return f"parity cases {row} --adopt --max-length {edge.length + _ROOM}"


def warn_of_unreached(row: str, reference: Reference, prompts: list[Expected]) -> None:
    lengths = [len(each.prompt_ids) + each.tokens - 1 for each in prompts]
    for edge in unreached(edges_of(reference.checkpoint.config), lengths):
        note(f"warning: no prompt reaches {edge}. To test it: {how_to_reach(row, edge)}")


def prefill_chunks(own: Collection[Edge], room: float, *, is_asked_for: bool) -> list[Edge]:
    """Return the longer chunk sizes to cross: those up to the model's last edge, or all that fit if asked for."""
    taken = {edge.length for edge in own}
    longest = room if is_asked_for else max(taken, default=0)
    sizes = (_FIRST_LONG_CHUNK << doubling for doubling in range(int(longest // _FIRST_LONG_CHUNK).bit_length()))
    chunks = (Edge(edges.PREFILL_CHUNK, size) for size in sizes if size not in taken)
    return [chunk for chunk in chunks if needed_length(chunk) <= room]


def across(edge: Edge, reference: Reference, excerpt: Excerpt, room: int) -> list[Prompt]:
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


def apart_at(switches: Collection[int], prompts: list[Prompt], tokens: int) -> list[Prompt]:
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
