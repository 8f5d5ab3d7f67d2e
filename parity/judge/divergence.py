"""Where an output leaves its golden, and by what margin."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Literal

from parity.judge.constants import NEAR_TIE
from parity.store.records.golden import Expected
from parity.store.records.judgement import Divergence
from parity.store.records.oracle import Floats, Ints, Oracle
from parity.store.records.trace import NO_TOKEN, Output

TIE = 1e-6
_CONTEXT = 60
_OUTSIDE_TOP_20 = 99_999_000

Source = Literal["oracle", "engine", "bound", "imported"]


def divergences(
    oracle: Oracle, index: int, golden: Expected, output: Output, gap_limit: float = 0
) -> Iterator[Divergence]:
    """Yield each position at which `output` differs from `golden`, which is the oracle's prompt or an anchor's."""
    expected, near_tie = golden.ids, min(max(NEAR_TIE[0], gap_limit), NEAR_TIE[1])
    if expected == output.ids:
        return
    for position, (wanted, actual) in enumerate(zip_longest(expected, output.ids)):
        if wanted == actual:
            continue
        if actual is None and output.unknown:
            return
        # An output that stops at a divergence was not prompted again: the rest is unjudged, not missing.
        if actual is None and position and output.ids[position - 1] != expected[position - 1]:
            return
        margin, source = None, None
        if wanted is not None and actual is not None:
            margin, source = _margin(oracle, index, expected[:position], output, wanted, actual)
        yield Divergence(
            position,
            wanted,
            actual,
            expected_text=oracle.texts.get(wanted) if wanted is not None else None,
            actual_text=oracle.texts.get(actual) if actual is not None else None,
            context=context(golden, position),
            margin=None if margin is None else round(margin, 7),
            margin_from=source,
            closeness=_closeness(margin, source, near_tie),
        )
        if wanted is None or actual is None:
            return


def context(golden: Expected, position: int) -> str:
    """Return the end of the text that comes before a position."""
    prompt = golden.text or "".join(f"<{token}>" for token in golden.prompt_ids[-8:])
    text = prompt + "".join(f"<{token}>" if text is None else text for token, text in golden.output[:position])
    return text if len(text) <= _CONTEXT else "..." + text[-_CONTEXT:]


def candidates(ids: Ints, logprobs: Floats) -> dict[int, float]:
    """Return one position's finite log-probabilities by ID."""
    pairs = zip(ids.tolist(), logprobs.tolist(), strict=True)
    return {token: value for token, value in pairs if token != NO_TOKEN and abs(value) < float("inf")}


def oracle_candidates(oracle: Oracle, index: int, prefix: list[int]) -> dict[int, float]:
    """Return the oracle's log-probabilities after `prefix`, or none if the prefix leaves the oracle's output."""
    ids = oracle.golden.prompts[index].ids
    if not oracle.has_floats or len(prefix) >= len(ids) or ids[: len(prefix)] != prefix:
        return {}
    line = oracle.spans[index].start + len(prefix)
    return candidates(oracle.top_ids[line], oracle.top_logprobs[line])


def _margin(
    oracle: Oracle, index: int, prefix: list[int], output: Output, wanted: int, actual: int
) -> tuple[float | None, Source | None]:
    position = len(prefix)
    reference = oracle_candidates(oracle, index, prefix)
    own = candidates(output.top_ids[position], output.top_logprobs[position])
    if wanted in reference and actual in reference:
        return abs(reference[wanted] - reference[actual]), "oracle"
    if wanted in own and actual in own:
        return abs(own[wanted] - own[actual]), "engine"
    for listed in (reference, own):
        if known := [listed[token] for token in (wanted, actual) if token in listed]:
            return known[0] - min(listed.values()), "bound"
    if oracle.golden.prompts[index].ids[: position + 1] == [*prefix, wanted]:
        for gaps in oracle.golden.gaps.values():
            if gaps.ids[index][: position + 1] == [*prefix, actual]:
                millinats = gaps.millinats[index][position]
                return (None if millinats >= _OUTSIDE_TOP_20 else millinats / 1000), "imported"
    return None, None


def _closeness(
    margin: float | None, source: Source | None, near_tie: float
) -> Literal["tie", "near-tie", "clear"] | None:
    if margin is None:
        return "clear" if source == "imported" else None
    if margin > near_tie:
        return "clear"
    if source == "bound":
        return None
    return "tie" if margin <= TIE else "near-tie"
