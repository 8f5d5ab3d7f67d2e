"""Finding the positions that the error is confined to: decoding, block boundaries, batches or later requests."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.engines.follow import batches
from parity.explain.causes import Cause, counted
from parity.explain.evidence.onset import Onset
from parity.explain.recorded_run import RecordedRun
from parity.judge.drift import Mask
from parity.store.records.judgement import CauseName
from parity.store.records.oracle import Floats, Ints

_PAGES = (8, 16, 32, 64, 128, 256)
_BLOCK = 16
"""The smallest block that a prefix cache usually holds."""
_MIN_Z = 5
_FEWEST = 2
_QUIET = 0.8
"""Errors below this share of the noise are all alike."""
_DECISIVE_RATIO = 3
_MORE_SPECIFIC = 1.1
_MOSTLY_WRONG = 1.3
"""The median error inside a split, as a multiple of that outside it. Less means that it only contains the fault."""


@dataclass(frozen=True, slots=True)
class ErrorPattern:
    cause: Cause
    is_decisive: bool
    """The contrast is so large that no fault of arithmetic needs to be tried."""


@dataclass(frozen=True, slots=True)
class _Split:
    name: CauseName
    words: str
    inside: Mask
    where: str | None = None


@dataclass(frozen=True, slots=True)
class _RequestLayout:
    """How each judged position was asked for."""

    request: Ints
    place: Ints
    batch_size: Ints
    padding: Ints
    start: Ints
    """The length of the prompt in that request."""
    before: Ints
    """How long the last sequence in the same place of a batch had grown."""
    cached: Ints
    """How many of the prompt's first blocks an earlier request had, after the same tokens."""
    misplaced: Ints
    """The same, but for the blocks that an earlier request first had after other tokens."""


def error_pattern(run: RecordedRun, onset: Onset | None) -> ErrorPattern | None:
    """Return the split of the positions that best separates the wrong ones from the rest, if one does.

    There is none if the length alone separates them best.
    """
    known = run.comparable
    if not known.any():
        return None
    levels = np.log(np.maximum(np.nan_to_num(run.ratios), _QUIET))
    best, best_score = None, 0.0
    # The splits come plainest first, and a later one must do clearly better.
    for split in _splits(run, onset):
        inside, rest = split.inside & known, ~split.inside & known
        if inside.any() and rest.sum() >= _FEWEST and run.is_clean(rest) and not run.is_clean(inside):
            score = _contrast(levels[inside], levels[rest])
            if score > best_score * (1 if best and best.name == split.name else _MORE_SPECIFIC):
                best, best_score = split, score
    if best is None or best.name == "unknown":
        return None
    inside, rest = best.inside & known, ~best.inside & known
    scatter = max(levels[rest].std(), 0.3) * np.sqrt(1 / inside.sum() + 1 / rest.sum())
    if levels[inside].mean() - levels[rest].mean() < _MIN_Z * scatter:
        return None
    if np.median(levels[inside]) - np.median(levels[rest]) < np.log(_MOSTLY_WRONG):
        return None
    evidence = (
        f"the error is {run.ratio(inside):.3g} times the noise at the {counted(int(inside.sum()))} {best.words}, "
        f"and {run.ratio(rest):.2g} times at the other {rest.sum()}"
    )
    is_decisive = run.ratio(inside) > _DECISIVE_RATIO
    return ErrorPattern(Cause(best.name, f"the engine goes wrong only {best.words}", evidence, best.where), is_decisive)


def _contrast(inside: Floats, rest: Floats) -> float:
    """Return the between-group sum of squares."""
    return float(max(inside.mean() - rest.mean(), 0) ** 2 / (1 / len(inside) + 1 / len(rest)))


def _splits(run: RecordedRun, onset: Onset | None) -> Iterator[_Split]:
    asked = _request_layout(run)
    decoding = run.lengths > asked.start
    yield _Split("decode-path", "after a request's first token", decoding)
    splits = list(_narrower(asked, run.lengths))
    if onset:
        long = run.lengths > onset.right
        splits.insert(0, _Split("unknown", onset.where, long))
        splits.append(_Split("batching", "in a long prompt of a batch", long & (asked.batch_size > 1)))
    for split in splits:
        yield split
        yield _Split(split.name, f"{split.words}, in decoding", split.inside & decoding, split.where)


def _narrower(asked: _RequestLayout, lengths: Ints) -> Iterator[_Split]:
    yield _Split("request-state", "after another request", asked.request > 0)
    yield _Split("request-state", "after another prompt", (asked.request > 0) | (asked.place > 0))
    yield _Split("request-state", "after a longer request", asked.before > lengths)
    yield _Split("batching", "in a batch", asked.batch_size > 1)
    yield _Split("batching", "in a batch with a longer prompt", asked.padding > 0)
    yield _Split("batching", "after the first prompt of a batch", asked.place > 0)
    yield _Split("prefix-cache", "in a prompt that begins as an earlier one did", asked.cached > 0)
    yield _Split("prefix-cache", "in a prompt that repeats a block after another prefix", asked.misplaced > 0)
    for page in _PAGES:
        for offset, words in ((0, "a multiple"), (1, "one more than a multiple")):
            where, past = f"blocks of {page}", (lengths - offset) % page
            yield _Split("kv-boundary", f"where the length is {words} of {page}", past == 0, where)
            # What a step gets wrong stays in the cache, until the next prefill.
            yield _Split(
                "kv-boundary", f"once the length has been {words} of {page}", lengths - past > asked.start, where
            )
            if not offset:
                crossed = lengths - past >= asked.start
                yield _Split("kv-boundary", f"once a request has had a length that {page} divides", crossed, where)


def _request_layout(run: RecordedRun) -> _RequestLayout:
    """Reconstruct the requests that `follow` made."""
    prompts, outputs = run.oracle.golden.prompts, run.outputs
    planned = list(batches(prompts, sorted(outputs), run.target.batch_size))
    starts = {index: [0, *output.restarts] for index, output in outputs.items()}
    again = [(batch, turn) for batch in planned for turn in range(1, max(len(starts[index]) for index in batch))]
    table = np.zeros((8, len(run.errors.lines)), np.int64)
    grown: dict[int, int] = {}
    parents: dict[tuple[int, ...], list[int]] = {}
    for request, (batch, turn) in enumerate([*((batch, 0) for batch in planned), *again]):
        sent = {index: starts[index][turn] for index in batch if turn < len(starts[index])}
        lengths = {index: len(prompts[index].prompt_ids) + done for index, done in sent.items()}
        for place, (index, done) in enumerate(sent.items()):
            facts = (request, place, len(sent), max(lengths.values()) - lengths[index], lengths[index])
            hits = _cache_hits(prompts[index].prompt_ids + prompts[index].ids[:done], parents)
            if span := run.errors.spans.get(index):
                table[:, span.start + done : span.stop] = np.array([*facts, grown.get(place, 0), *hits])[:, None]
            grown[place] = len(prompts[index].prompt_ids) + prompts[index].tokens - 1
    return _RequestLayout(*table)


def _cache_hits(ids: list[int], parents: dict[tuple[int, ...], list[int]]) -> tuple[int, int]:
    """Count the first blocks that `parents` holds after the same tokens and after others, and add the new blocks."""
    same = other = 0
    is_leading = True
    for start in range(0, len(ids) - _BLOCK, _BLOCK):
        block = tuple(ids[start : start + _BLOCK])
        if is_leading := is_leading and block in parents:
            is_same = parents[block] == ids[:start]
            same, other = same + is_same, other + (not is_same)
        else:
            parents[block] = ids[:start]
    return same, other
