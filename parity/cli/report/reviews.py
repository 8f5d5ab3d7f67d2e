"""What a reviewer is asked to sign, for the terminal and for a pull request's job summary."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from parity.cli.report.change_summary import ChangeSummary, OldAndNew
from parity.cli.report.result import ResultView
from parity.cli.report.review_summary import CitedRun, ReviewSummary, summarize
from parity.review.log.working_log import WorkingEventLog
from parity.store.host.actions import code
from parity.store.host.words import count, indented
from parity.store.records.review import StoredEvent

_MOST_TOKENS = 5
_MOST_ANCHORS = 3
_MOST_MARKDOWN_TOKENS = 10


def subject_lines(log: WorkingEventLog, subject: StoredEvent[Any]) -> Iterator[str]:
    """Describe a diagnosis or a revision in full, with the decisions on it so far."""
    return review_lines(summarize(log, subject), everything=True)


def summary_lines(summary: ReviewSummary) -> Iterator[str]:
    """Yield the part of a review that must be read: who asks for what, and what stands out."""
    yield from (f"{summary.kind} {summary.subject.id}", summary.signed)
    for title, text in summary.texts.items():
        yield from (f"{title}:", *indented(text))
    yield from (*summary.points, *summary.warnings)


def review_lines(summary: ReviewSummary, *, everything: bool) -> Iterator[str]:
    """Yield the summary, and then the details. Without `everything`, unremarkable tokens and runs are only counted."""
    yield from summary_lines(summary)
    further = [] if everything else _further_anchors(summary.changes)
    changes = [each for each in summary.changes if each not in further]
    runs = [run for run in summary.runs if everything or run.is_example]
    if changes or runs:
        yield ""
    room = _MOST_TOKENS
    hidden = Counter(anchor=len(further), run=len(summary.runs) - len(runs))
    for change in changes:
        # Even when there is no more room, the worst token of a suspicious golden is shown.
        shown = _first_tokens(change, None if everything else max(room, change.suspicious))
        yield change.title
        yield from indented(change.overview) if change.overview else ()
        yield from (f"  {line}" for each in shown for line in _difference_lines(each))
        hidden["moved token"] += len(change.differences) - len(shown)
        room -= sum(each.is_token for each in shown)
    yield from _suspicious_anchor_lines(further)
    for run in runs:
        yield from _run_lines(run, everything)
    if left_out := ", ".join(count(number, f"more {noun}") for noun, number in hidden.items() if number):
        yield f"not shown: {left_out}. To see everything: parity review {summary.subject.short} --full"
    yield from summary.decisions


def _further_anchors(changes: list[ChangeSummary]) -> list[ChangeSummary]:
    """Return the anchors in which only tokens moved, without the worst few. A short review gives no details of them."""
    return [each for each in changes if each.anchor and each.moves_only_tokens][_MOST_ANCHORS:]


def _suspicious_anchor_lines(changes: list[ChangeSummary]) -> Iterator[str]:
    anchors: dict[str, list[str]] = {}
    for change in changes:
        if change.suspicious:
            anchors.setdefault(change.overview, []).append(change.anchor)
    for overview, names in anchors.items():
        yield from (f"also suspicious: {', '.join(names)}", f"  {overview}")


def _first_tokens(change: ChangeSummary, most: int | None) -> list[OldAndNew]:
    tokens = [each for each in change.differences if each.is_token]
    return tokens[:most] + [each for each in change.differences if not each.is_token]


def _difference_lines(each: OldAndNew) -> list[str]:
    if each.is_token:
        return [each.what, f"  old {each.old}", f"  new {each.new}", f"  {each.note}"]
    if each.old is None or each.new is None:
        return [" ".join(filter(None, ("+" if each.old is None else "-", each.what, each.old or each.new)))]
    return [f"{each.what}: {each.old} -> {each.new}{f' ({each.note})' if each.note else ''}"]


def _run_lines(run: CitedRun, everything: bool) -> Iterator[str]:
    yield f"{run.role}: receipt {run.name[:12]}{'' if run.stored else ', which is missing'}"
    if run.stored:
        yield from (f"  {line}" for line in ResultView(run.stored.receipt).lines("verbose" if everything else "brief"))


def review_markdown(summary: ReviewSummary) -> str:
    """Return a review for GitHub, with each change as a table of old beside new."""
    lines = [f"\n### The {summary.kind} {summary.subject.short}\n", code(summary.signed) + "\n"]
    lines += [f"> **{title.capitalize()}:** {code(text)}\n" for title, text in summary.texts.items()]
    lines += [f"- {code(text)}" for text in (*summary.points, *summary.warnings, *summary.decisions)]
    for change in summary.changes:
        title = " ".join(code(text) for text in (change.title, change.overview) if text)
        lines.append(f"\n<details{' open' if not change.is_routine else ''}><summary>{title}</summary>\n")
        if shown := _first_tokens(change, _MOST_MARKDOWN_TOKENS):
            lines += ["| What | Old | New | Note |", "|---|---|---|---|", *map(_table_row, shown)]
        if len(shown) < len(change.differences):
            lines.append(f"\nAnd {count(len(change.differences) - len(shown), 'more moved token')}.")
        lines.append("\n</details>")
    return "\n".join([*lines, f"\nTo read it all, and to decide: `parity review {summary.subject.short}`\n"])


def _table_row(each: OldAndNew) -> str:
    cells = (code(text) if text else "" for text in (each.what, each.old, each.new, each.note))
    return f"| {'⚠️ ' if each.suspicious else ''}{' | '.join(cells)} |"
