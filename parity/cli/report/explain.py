"""An explanation, for the terminal and as JSON."""

import shlex
import textwrap
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from parity.explain.causes import Explanation, difference_text
from parity.run.explaining import GroupExplanation

_WIDTH = 110
_MOST_DIFFERENCES = 12


def next_command(explanation: Explanation, findings: list[str] | None = None) -> str | None:
    """Return a `parity diagnose` command to paste, or None if the run has no open finding."""
    first = explanation.causes[0]
    if not explanation.finding:
        return None
    summary = "WHAT WENT WRONG" if first.cause == "unknown" else _unwrap(f"{first.cause}: {first.summary}")
    quoted = f'"{summary}"' if "'" in summary and not set(summary) & set('"$`!\\') else shlex.quote(summary)
    return f"parity diagnose {' '.join(findings or [explanation.finding])} --cause {first.blame} --summary {quoted}"


def explanation_lines(explanation: Explanation, findings: list[str] | None = None) -> Iterator[str]:
    """Describe an explanation. `findings` are all those that it stands for, if they are more than its own."""
    failed = explanation.verdict == "fail"
    run = f"{'failed' if failed else 'did not fail'} in run {explanation.receipt[:12]}"
    yield f"{explanation.row} {explanation.target} {run}" + (
        f", finding {explanation.finding}" if explanation.finding else ""
    )
    yield from cause_lines(explanation)
    yield ""
    yield from _difference_lines(explanation)
    for text in explanation.notes:
        yield from _wrapped(text)
    if failed:
        yield ""
        yield from _next_step_lines(explanation, findings)


def cause_lines(explanation: Explanation) -> Iterator[str]:
    """List the causes with their evidence, each after an empty line."""
    for number, cause in enumerate(explanation.causes, 1):
        yield ""
        where = f" ({_unwrap(cause.where)})" if cause.where else ""
        yield f"{number}. {cause.cause}{where}: {_unwrap(cause.summary)}"
        yield from _wrapped(f"{cause.evidence[0].upper()}{cause.evidence[1:]}.", "   ")


def _difference_lines(explanation: Explanation) -> Iterator[str]:
    if not explanation.last_pass:
        yield "There is no earlier pass to compare with."
    elif not explanation.differences:
        yield f"Nothing on record differs from the pass {explanation.last_pass[:12]}."
    else:
        yield f"What differs from the pass {explanation.last_pass[:12]}:"
        yield from (f"  {_unwrap(difference_text(each))}" for each in explanation.differences[:_MOST_DIFFERENCES])
        if len(explanation.differences) > _MOST_DIFFERENCES:
            yield f"  and more: `parity compare {explanation.last_pass[:12]} {explanation.receipt[:12]}`"


def _next_step_lines(explanation: Explanation, findings: list[str] | None) -> Iterator[str]:
    first = explanation.causes[0]
    if command := next_command(explanation, findings):
        yield "Once you know the cause, sign it:" if first.cause == "unknown" else "If you agree, sign it:"
        yield f"  {command}"
    else:
        run = f"parity run {explanation.row} --target {explanation.target}"
        yield f"No open finding holds this failure. If it still fails, `{run}` opens one, and then:"
        yield f"  parity diagnose FINDING --cause {first.blame} --summary 'WHAT WENT WRONG'"


def _unwrap(text: str) -> str:
    return " ".join(text.split())


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(text, _WIDTH, initial_indent=indent, subsequent_indent=indent or "  ", break_on_hyphens=False)


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    causes = [asdict(each) | {"evidence": f"{each.summary}: {each.evidence}"} for each in explanation.causes]
    shown = asdict(explanation) | {"causes": causes, "diagnose": next_command(explanation)}
    del shown["unchecked"]  # these are among the notes
    return shown


def group_lines(group: GroupExplanation) -> Iterator[str]:
    for number, shared in enumerate(group.causes):
        if number:
            yield ""
        if len(shared.findings) > 1:
            yield f"The receipts of {len(shared.findings)} findings point the same way. This is the first of them:"
        yield from explanation_lines(shared.explanation, shared.findings)
    yield from (f"{name} was not explained: {reason}" for name, reason in group.unexplained.items())


def group_json(group: GroupExplanation) -> dict[str, Any]:
    """Return the keys of the first explanation, and in `groups` each explanation with the findings that share it."""
    groups = [
        explanation_json(each.explanation)
        | {"findings": each.findings, "diagnose": next_command(each.explanation, each.findings)}
        for each in group.causes
    ]
    return groups[0] | {"groups": groups, "unexplained": group.unexplained}
