"""The report for a pull request or a job summary."""

import html
import re
from collections.abc import Iterator

from parity.host.console import printable
from parity.host.words import count
from parity.report.data import ReportData, TargetDetail
from parity.report.judgement import first_failure, receipt_lines
from parity.report.matrix import finding_stage, notices, row_summary, target_detail

LIMIT = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_MARKS = {"failing": "❌", "stale": "⚠️", "passing": "✅", "not-run": "➖"}
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$!\n]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")
"""An underscore inside a word is no markup, and stays readable."""


def code(text: str) -> str:
    """Text that stays text, even in a table. Inside <code>, GitHub makes no mention or link of it either."""
    return "<code>" + _MARKUP.sub(lambda match: f"&#{ord(match[0])};", printable(text)) + "</code>"


def markdown_report(dossier: ReportData) -> str:
    """What matters most comes first, so that a report that has to be cut still says it."""
    text = ""
    for block in _blocks(dossier):
        if len(text) + len(block) > LIMIT:
            return text + "\nThe rest is cut for length. `parity report --html FILE` has it all.\n"
        text += block + "\n"
    return text


def _blocks(dossier: ReportData) -> Iterator[str]:
    rows = dossier.overview.rows
    totals = ((status, sum(row.status == status for row in rows)) for status in _MARKS)
    title = ", ".join(f"{count(total, 'row')} {status}" for status, total in totals if total)
    yield f"## parity: {title or 'no rows'}\n"
    yield from (f"> {code(notice)}\n" for notice in notices(dossier.overview))
    yield from (f"> {code(row.row)} cannot be read: {code(row.error)}\n" for row in rows if row.error)
    for row in rows:
        for finding in row.findings:
            owner = code(row.owner or "nobody")
            yield f"- **Finding** {code(finding.id)}: {code(finding_stage(finding))}, owner {owner}."
            if finding.state.diagnosis:
                yield f"  Diagnosis: {code(finding.state.diagnosis.event.summary)}."
            yield f"  Next: {code(finding.step.command)}"
    yield "\n| Row | Target | Status | Detail |\n|---|---|---|---|"
    idle: dict[str, list[str]] = {}
    for file in sorted(dossier.targets, key=lambda each: list(_MARKS).index(each.target.status)):
        if file.target.status == "not-run":
            idle.setdefault(file.row.row, []).append(file.target.target)
        else:
            yield _line(file.row.row, [file.target.target], file.target.status, _detail(file))
    yield from (_line(row, targets, "not-run", "") for row, targets in idle.items())
    for file in dossier.targets:
        for failure in file.failures:
            lines = html.escape(printable("\n".join(receipt_lines(failure.sealed.receipt))), quote=False)
            title = code(f"{file.row.row} {file.target.target}: receipt {failure.sealed.id[:12]}")
            yield f"\n<details><summary>{title}</summary>\n\n<pre>{lines}</pre>\n\n</details>"


def _line(row: str, targets: list[str], status: str, detail: str) -> str:
    return f"| {code(row)} | {', '.join(map(code, targets))} | {_MARKS[status]} {status} | {detail and code(detail)} |"


def _detail(file: TargetDetail) -> str:
    if not file.failures:
        return target_detail(file.target) or row_summary(file.row)
    receipt = file.failures[0].sealed.receipt
    return "; ".join([first_failure(receipt.judgement), *receipt.labels])
