"""Where the error is: beyond a length, in a few prompts, in decoding, at block boundaries or in later requests."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from parity.engines.follow import batches
from parity.explain.causes import prompt_list
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.judge.drift import Mask
from parity.store.host.words import count
from parity.store.records import edges
from parity.store.records.judgement import Cause, CauseName
from parity.store.records.oracle import Floats, Ints

_FEWEST_RIGHT = 16
_BY_EDGE: dict[str, CauseName] = {
    edges.SLIDING_WINDOW: "sliding-window",
    edges.ATTENTION_CHUNK: "sliding-window",
    edges.ROPE_SWITCH: "rope-scaling",
    edges.ROPE_SCALING: "rope-scaling",
}
_EDGE_SLACK = 2
_ABRUPT = 3
"""An error begins abruptly if it is at once this many times its limit. One that grows crosses the limit by little."""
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
TEXT_ENGINES = ("ollama", "openai")
"""These tokenize each prompt themselves."""
_MOST_WRONG, _FEWEST_CLEAN = 1 / 3, 3
_LEAST_CONTRAST = 5


@dataclass(frozen=True, slots=True)
class Onset:
    """The engine is right where it attends to `right` tokens, and wrong where it attends to `wrong`."""

    right: int
    wrong: int
    prompt: int
    """A prompt that is wrong at that length."""
    excess: float
    """The error there, as a multiple of its limit."""
    in_prefill: bool
    """Whether a request's first token is wrong, as far as is known."""
    in_decoding: bool = True
    is_bisected: bool = False

    @property
    def where(self) -> str:
        if self.is_exact:
            return f"beyond {self.right} tokens"
        return f"from a length between {self.right + 1} and {self.wrong} tokens"

    @property
    def is_exact(self) -> bool:
        return self.wrong == self.right + 1

    @property
    def evidence(self) -> str:
        source = f"asked again with the start of prompt {self.prompt}, the engine" if self.is_bisected else "the engine"
        phase = (
            "" if self.in_prefill == self.in_decoding else f" in {'prefill' if self.in_prefill else 'decoding'} only"
        )
        return (
            f"{source} is right at a length of {self.right} tokens, "
            f"and uses {self.excess:.0%} of its limit at {self.wrong}{phase}"
        )

    def usual_lengths(self) -> list[int]:
        """Return the powers of two after which the error could begin, longest first. A slight one shows late."""
        return [2**power for power in range(20, 3, -1) if self.right / 2 <= 2**power < self.wrong]

    def cause(self, model_edges: list[edges.Edge]) -> Cause | None:
        """Return what the length shows, if the error begins abruptly there."""
        if not self.is_exact or self.excess < _ABRUPT:
            return None
        summary = f"the engine goes wrong only {self.where}"
        near = [each for each in model_edges if each.kind in _BY_EDGE and abs(each.length - self.right) <= _EDGE_SLACK]
        names = {_BY_EDGE[edge.kind] for edge in near}
        if not self.in_decoding and not any(edge.kind == edges.ROPE_SWITCH for edge in near):
            names.add("chunked-prefill")
        if len(names) > 1:
            return None
        if near:
            summary += f", which is at {near[0]}"
        elif names:
            summary = f"a prefill of more than {self.right} tokens is wrong, and decoding past that length is right"
        return Cause(names.pop() if names else "kv-boundary", summary, self.evidence, self.where)


def onset_of(run: RecordedRun) -> Onset | None:
    """Return the lengths between which the run's error begins, or None if short sequences have it too."""
    excess = np.nan_to_num(run.ratios) / ratio_limit(run.noise, 1)
    wrong = np.flatnonzero(run.failed_positions & run.comparable & (excess > 1))
    if not wrong.size:
        return None
    first = wrong[np.lexsort((-excess[wrong], run.lengths[wrong]))[0]]
    shorter = run.lengths < run.lengths[first]
    if shorter.sum() < _FEWEST_RIGHT or not run.is_clean(shorter):
        return None
    prompts, positions = run.errors.prompts.tolist(), run.errors.positions.tolist()
    in_prefill = any(positions[at] in (0, *run.outputs[prompts[at]].restarts) for at in wrong)
    right = int(run.lengths[shorter].max())
    return Onset(right, int(run.lengths[first]), prompts[first], float(excess[first]), in_prefill)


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
        f"the error is {run.ratio(inside):.3g} times the noise at the {count(int(inside.sum()), 'position')} "
        f"{best.words}, and {run.ratio(rest):.2g} times at the other {rest.sum()}"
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
        is_leading = is_leading and block in parents
        if is_leading:
            is_same = parents[block] == ids[:start]
            same, other = same + is_same, other + (not is_same)
        else:
            parents[block] = ids[:start]
    return same, other


def few_wrong_prompts(run: RecordedRun) -> list[Cause]:
    """Blame the tokenizer if a few prompts are wrong from their first token. Wrong arithmetic would touch them all."""
    spans = {index: span for index, span in run.errors.spans.items() if np.isfinite(run.ratios[span]).any()}
    wrong = [index for index, span in spans.items() if not run.is_clean(span)]
    if not wrong or len(wrong) > _MOST_WRONG * len(spans) or len(spans) - len(wrong) < _FEWEST_CLEAN:
        return []
    prompts, inside = run.oracle.golden.prompts, np.isin(run.errors.prompts, wrong)
    # Any other engine has a text to tokenize only where the prompt was written as one.
    if run.target.engine not in TEXT_ENGINES and not all(prompts[index].tokenized for index in wrong):
        return []
    lengths = {index: len(prompts[index].prompt_ids) for index in spans}
    # If only the longest prompts are wrong, their length is the likelier reason.
    if min(lengths[index] for index in wrong) > max(lengths[index] for index in spans if index not in wrong):
        return []
    least = _LEAST_CONTRAST * max(run.ratio(~inside), 1)
    if not all(run.ratios[spans[index].start] > least for index in wrong):
        return []
    where = prompt_list(wrong)
    evidence = (
        f"the error is {run.ratio(inside):.3g} times the noise in {where}, from the first token on, "
        f"and {run.ratio(~inside):.2g} times in the other {len(spans) - len(wrong)} prompts"
    )
    return [Cause("prompt-tokens", "the engine seems to read some prompts as other tokens", evidence, where)]
