"""The report as JUnit XML: a suite for each row, and a case for each target."""

from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from parity.host.console import printable
from parity.report.data import ReportData, TargetDetail
from parity.report.judgement import first_failure, receipt_lines
from parity.report.matrix import finding_stage, notices, target_detail

_COUNTED = {"tests": "testcase", "failures": "failure", "errors": "error", "skipped": "skipped"}


def junit_report(dossier: ReportData) -> str:
    """Only a passing target is a passing case. One that is stale or not run is skipped."""
    root = Element("testsuites", name="parity", timestamp=dossier.created[:19])
    suites = {row.row: SubElement(root, "testsuite", name=printable(row.row)) for row in dossier.overview.rows}
    for row in dossier.overview.rows:
        if said := list(notices(dossier.overview)):
            properties = SubElement(suites[row.row], "properties")
            properties.extend([Element("property", name="notice", value=printable(notice)) for notice in said])
        if row.error:
            case = SubElement(suites[row.row], "testcase", classname=printable(row.row), name="row")
            SubElement(case, "error", message=printable(row.error))
    for file in dossier.targets:
        suites[file.row.row].append(_case(file))
    for element in (root, *suites.values()):
        element.attrib |= {name: str(len(list(element.iter(tag)))) for name, tag in _COUNTED.items()}
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"


def _case(file: TargetDetail) -> Element:
    status, detail = file.target.status, printable(target_detail(file.target))
    seconds = file.latest.receipt.seconds if file.latest else 0
    case = Element("testcase", classname=printable(file.row.row), name=file.target.target, time=str(seconds))
    if status == "failing":
        lines: list[str] = []
        for failure in file.failures:
            lines += receipt_lines(failure.sealed.receipt)
            if finding := failure.finding:
                lines += [f"finding {finding.id}: {finding_stage(finding)}", f"next: {finding.step.command}"]
        message = first_failure(file.failures[0].sealed.receipt.judgement) if file.failures else "an open finding"
        SubElement(case, "failure", message=printable(message)).text = printable("\n".join(lines))
    elif status != "passing":
        SubElement(case, "skipped", message=f"{status}: {detail}".removesuffix(": "))
    if detail:
        SubElement(case, "system-out").text = detail
    return case
