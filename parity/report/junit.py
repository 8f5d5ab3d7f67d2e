"""The report as JUnit XML: a suite for each row, and a case for each target."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.host.console import printable
from parity.report.data import ReportData, TargetDetail
from parity.report.judgement import first_failure, receipt_lines
from parity.report.matrix import finding_stage, notices, target_detail

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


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
            lines += receipt_lines(failure.stored.receipt)
            if finding := failure.finding:
                lines += [f"finding {finding.id}: {finding_stage(finding)}", f"next: {finding.step.command}"]
        message = first_failure(entry.failures[0].stored.receipt.judgement) if entry.failures else "an open finding"
        SubElement(case, "failure", message=printable(message)).text = printable("\n".join(lines))
    elif status != "passing":
        SubElement(case, "skipped", message=f"{status}: {detail}".removesuffix(": "))
    if detail:
        SubElement(case, "system-out").text = detail
    return case
