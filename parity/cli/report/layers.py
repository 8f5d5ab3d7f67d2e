"""A comparison of hidden states in words, for the terminal and the HTML report, and as JSON."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from parity.store.host import words
from parity.store.records.codec import plain
from parity.store.records.layers import ComparedTensor, LayerComparison

_MOST_LISTED = 4
_STATUS_WORDS = {"matches": "matches", "wrong": "WRONG", "near-tie": "not judged: its routing is near a tie"}


def headline(comparison: LayerComparison) -> str:
    if wrong := comparison.first_wrong:
        return f"{wrong.where} is the first part to go wrong"
    if comparison.outcome == "inconclusive":
        return "inconclusive: no tensor after the embeddings could be judged"
    matching = sum(tensor.status == "matches" for tensor in comparison.tensors)
    return f"nothing is wrong in the {words.count(matching, 'tensor')} compared"


def details(comparison: LayerComparison) -> Iterator[str]:
    """Yield the evidence for the headline, and then what the comparison leaves open."""
    if wrong := comparison.first_wrong:
        tensor = next(each for each in comparison.tensors if each.name == wrong.tensor)
        start = "" if tensor.first_position is None else f", first at position {tensor.first_position:,}"
        yield (
            f"evidence: given the engine's own input, {label(tensor)} is off by {share(tensor.error)} where "
            f"{comparison.dtype} explains {share(tensor.limit)}{start}"
        )
        if wrong.hint:
            yield f"hint: {wrong.hint}"
        given = {each.name for each in comparison.tensors}
        if wrong.suspects[1:] and (lacking := [name for name in wrong.suspects if name not in given]):
            yield f"to narrow it down, also save: {words.listed(lacking, _MOST_LISTED)}"
    if missing := comparison.not_compared:
        yield f"not compared: {', '.join(_ranges(missing))}"
    if len(comparison.prompt_ids) > 1 and (short := sum(tensor.tokens == 1 for tensor in comparison.tensors)):
        yield f"only the last token was compared in {words.count(short, 'tensor')}"
    if ties := max((tensor.near_ties for tensor in comparison.tensors), default=0):
        yield f"up to {words.count(ties, 'token')} of a tensor had a wider limit, as their routing is near a tie"
    for reason in dict.fromkeys(comparison.ignored.values()):
        names = [name for name, why in comparison.ignored.items() if why == reason]
        yield f"ignored {words.listed(names, _MOST_LISTED)}: {reason}"


def label(tensor: ComparedTensor) -> str:
    return tensor.name if tensor.source == tensor.name else f"{tensor.name} ({tensor.source})"


def share(error: float) -> str:
    return f"{100 * error:.2g}%" if error < 0.1 else f"{100 * error:,.0f}%" if error < 1e6 else "everything"


def status_text(tensor: ComparedTensor) -> str:
    return _STATUS_WORDS[tensor.status]


def _ranges(stages: list[str]) -> Iterator[str]:
    """Yield the stages, with each run of neighbouring layers as its first and last."""

    def offset(each: tuple[int, str]) -> int | str:
        return int(each[1].partition(".")[2]) - each[0] if "." in each[1] else each[1]

    for _, run in groupby(enumerate(stages), offset):
        names = [name for _, name in run]
        yield " to ".join(dict.fromkeys([names[0], names[-1]]))


def comparison_lines(comparison: LayerComparison) -> Iterator[str]:
    """Yield a line for each layer, with its first wrong tensor or else the one nearest its limit, and the result."""
    rows = [["tensor", "error", "limit", "accumulated", ""]]
    for stage in comparison.stages:
        if tensors := [tensor for tensor in comparison.tensors if tensor.stage == stage]:
            nearest = max(tensors, key=lambda each: (each.status == "matches", each.error / each.limit))
            shown = next((tensor for tensor in tensors if tensor.status == "wrong"), nearest)
            rows.append([label(shown), *map(share, (shown.error, shown.limit, shown.accumulated)), status_text(shown)])
    yield f"{comparison.model}: {words.count(len(comparison.prompt_ids), 'token')}, judged as {comparison.dtype}"
    yield from words.table(rows, "  ")
    yield headline(comparison)
    yield from (f"  {line}" for line in details(comparison))


def comparison_json(comparison: LayerComparison) -> dict[str, Any]:
    return {**plain(comparison), "not_compared": comparison.not_compared}
