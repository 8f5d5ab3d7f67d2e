"""`history`, `show` and `compare`, for the terminal."""

import shlex
from collections.abc import Iterator
from itertools import groupby

from parity.cli.report.result import ResultView
from parity.store.host.words import count, listed, table
from parity.store.ledger.compare import Difference, OutputComparison, sections
from parity.store.ledger.index import ReceiptSummary
from parity.store.ledger.receipts import StoredReceipt

_MOST_PROMPTS = 8


def history_lines(entries: list[ReceiptSummary], divergences: dict[str, dict[int, int]]) -> list[str]:
    """Tabulate runs with their first divergences, marking those that moved since the target's previous run."""
    rows = [["when", "target", "verdict", "commit", "receipt", "drift", "first divergence (prompt@position)"]]
    previous: dict[str, dict[int, int]] = {}
    for entry in entries:
        found = divergences.get(entry.id, {})
        rows.append(
            [
                entry.created[:19].replace("T", " "),
                entry.target,
                entry.verdict + (" (partial)" if entry.partial else ""),
                (entry.revision or "none")[:8] + ("+dirty" if entry.dirty else ""),
                entry.id[:12],
                "" if entry.drift is None else f"{entry.drift:.2g}",
                "; ".join(filter(None, [_movement(found, previous.get(entry.target), entry), *entry.labels])),
            ]
        )
        if not entry.partial:
            previous[entry.target] = found
    return table(rows)


def _movement(found: dict[int, int], before: dict[int, int] | None, entry: ReceiptSummary) -> str:
    parts = []
    for prompt, position in sorted(found.items()):
        moved = "" if before is None or before.get(prompt) == position else f" (was {before.get(prompt, 'none')})"
        parts.append(f"{prompt}@{position}{moved}")
    if entry.problem not in (None, "divergence"):
        parts.insert(0, str(entry.problem))
    elif not entry.partial:
        parts += [
            f"{prompt} matches (was {at})" for prompt, at in sorted((before or {}).items()) if prompt not in found
        ]
    return listed(parts, _MOST_PROMPTS)


def show_lines(stored: StoredReceipt) -> Iterator[str]:
    receipt = stored.receipt
    yield f"receipt {stored.id}"
    yield from ResultView(receipt).lines("full")
    yield from table(
        [["created", receipt.created], ["command", shlex.join(receipt.command)], ["exit", str(receipt.exit_status)]]
    )
    if receipt.reported:
        yield f"reported by {receipt.reported.source}, at revision {receipt.reported.revision or 'unknown'}"
    for section, values in sections(receipt).items():
        if section != "run" and (rows := [[name, str(value)] for name, value in values.items() if value is not None]):
            yield f"{section}:"
            yield from table(rows, "  ")


def comparison_lines(differences: list[Difference], outputs: OutputComparison) -> Iterator[str]:
    for section, group in groupby(differences, key=lambda each: each.section):
        yield f"{section}:"
        yield from table([[each.name, _shortened(each.first), "->", _shortened(each.second)] for each in group], "  ")
    if not differences:
        yield "the inputs, artifacts, source and runtime are the same"
    yield from _output_lines(outputs)


def _output_lines(outputs: OutputComparison) -> Iterator[str]:
    if outputs.differences is None:
        yield f"outputs: not comparable, as {outputs.not_comparable}"
        return
    shared = f"the {count(len(outputs.compared), 'prompt')} that both ran"
    if outputs.differences:
        yield f"outputs: different on {len(outputs.differences)} of {shared}"
    else:
        yield f"outputs: the same, bit for bit, on {shared}{' (IDs only)' if outputs.ids_only else ''}"
    for run, prompts in (("first", outputs.only_first), ("second", outputs.only_second)):
        if prompts:
            some = ", ".join(map(str, prompts[:_MOST_PROMPTS])) + (", ..." if len(prompts) > _MOST_PROMPTS else "")
            yield f"  not compared: {count(len(prompts), 'prompt')} that only the {run} run answered ({some})"
    for each in outputs.differences:
        ids = "the same IDs" if each.position is None else f"position {each.position}: {each.first} -> {each.second}"
        shift = f", log-probabilities moved by up to {each.largest_shift:.2g}" if each.largest_shift else ""
        yield f"  prompt {each.prompt}: {ids}{shift}"


def _shortened(value: object) -> str:
    text = "(none)" if value is None else str(value)
    return text[:12] if len(text) in (40, 64) and text.isalnum() else text
