"""The report as Markdown, for a pull request or a job summary, and as JUnit XML."""

import html
from collections.abc import Iterator
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.cli.report.data import ReportData, TargetDetail
from parity.cli.report.matrix import finding_stage, link_lines, notices, row_summary, target_detail
from parity.cli.report.result import ResultView
from parity.store.host.actions import code
from parity.store.host.console import printable
from parity.store.host.words import count

LIMIT = 60_000
"""GitHub refuses a comment of more than 65,536 characters."""
_MARKS = {"failing": "❌", "stale": "⚠️", "passing": "✅", "not-run": "➖"}
_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def markdown_report(report: ReportData) -> str:
    """Return the report. What matters most comes first, in case the end has to be cut."""
    text = ""
    for block in _blocks(report):
        if len(text) + len(block) > LIMIT:
            return text + "\nThe rest is cut for length. `parity report --html FILE` has it all.\n"
        text += block + "\n"
    return text


def _blocks(report: ReportData) -> Iterator[str]:
    rows = report.overview.rows
    totals = ((status, sum(row.status == status for row in rows)) for status in _MARKS)
    title = ", ".join(f"{count(total, 'row')} {status}" for status, total in totals if total)
    yield f"## parity: {title or 'no rows'}\n"
    yield from (f"> {code(notice)}\n" for notice in notices(report.overview))
    yield from (f"> {code(row.row)} cannot be read: {code(row.error)}\n" for row in rows if row.error)
    for row in rows:
        for finding in row.findings:
            owner = code(row.owner or "nobody")
            yield f"- **Finding** {code(finding.id)}: {code(finding_stage(finding))}, owner {owner}."
            if finding.state.diagnosis:
                yield f"  Diagnosis: {code(finding.state.diagnosis.event.summary)}."
            yield f"  Next: {code(finding.step.command)}"
    yield "\n| Row | Target | Status | Detail |\n|---|---|---|---|"
    not_run: dict[str, list[str]] = {}
    for entry in sorted(report.targets, key=lambda each: list(_MARKS).index(each.target.status)):
        if entry.target.status == "not-run":
            not_run.setdefault(entry.row.row, []).append(entry.target.target)
        else:
            yield _table_row(entry.row.row, [entry.target.target], entry.target.status, _detail(entry))
    yield from (_table_row(row, targets, "not-run", "") for row, targets in not_run.items())
    if links := [f"- {code(row.row)}: {code(line)}" for row in rows for line in link_lines(row)]:
        yield from ["", *links]
    for entry in report.targets:
        for failure in entry.failures:
            lines = html.escape(printable("\n".join(ResultView(failure.stored.receipt).lines("verbose"))), quote=False)
            title = code(f"{entry.row.row} {entry.target.target}: receipt {failure.stored.id[:12]}")
            yield f"\n<details><summary>{title}</summary>\n\n<pre>{lines}</pre>\n\n</details>"


def _table_row(row: str, targets: list[str], status: str, detail: str) -> str:
    return f"| {code(row)} | {', '.join(map(code, targets))} | {_MARKS[status]} {status} | {detail and code(detail)} |"


def _detail(entry: TargetDetail) -> str:
    if not entry.failures:
        return target_detail(entry.target) or row_summary(entry.row)
    receipt = entry.failures[0].stored.receipt
    return "; ".join([ResultView(receipt).first_failure, *receipt.labels])


def junit_report(report: ReportData) -> str:
    """Return the XML. Only a passing target is a passing case, and one that is stale or not run is skipped."""
    root = Element("testsuites", name="parity", timestamp=report.created[:19])
    suites = {row.row: SubElement(root, "testsuite", name=printable(row.row)) for row in report.overview.rows}
    for row in report.overview.rows:
        if texts := list(notices(report.overview)):
            properties = SubElement(suites[row.row], "properties")
            properties.extend([Element("property", name="notice", value=printable(notice)) for notice in texts])
        if row.error:
            case = SubElement(suites[row.row], "testcase", classname=printable(row.row), name="row")
            SubElement(case, "error", message=printable(row.error))
    for entry in report.targets:
        suites[entry.row.row].append(_case(entry))
    for element in (root, *suites.values()):
        element.attrib |= {name: str(len(list(element.iter(tag)))) for name, tag in _COUNTED.items()}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _case(entry: TargetDetail) -> Element:
    status, detail = entry.target.status, printable(target_detail(entry.target))
    seconds = entry.target.latest.seconds if entry.target.latest else 0
    case = Element("testcase", classname=printable(entry.row.row), name=entry.target.target, time=str(seconds))
    if status == "failing":
        lines: list[str] = []
        for failure in entry.failures:
            lines += ResultView(failure.stored.receipt).lines("verbose")
            if finding := failure.finding:
                lines += [f"finding {finding.id}: {finding_stage(finding)}", f"next: {finding.step.command}"]
        message = ResultView(entry.failures[0].stored.receipt).first_failure if entry.failures else "an open finding"
        SubElement(case, "failure", message=printable(message)).text = printable("\n".join(lines))
    elif status != "passing":
        SubElement(case, "skipped", message=f"{status}: {detail}".removesuffix(": "))
    if detail:
        SubElement(case, "system-out").text = detail
    return case
