"""The results of `run` for GitHub Actions: a job summary, and an annotation for each target that needs attention."""

from collections.abc import Iterator

from parity.errors import CANNOT_RUN, OK
from parity.host import actions
from parity.report.judgement import first_failure
from parity.report.markup import code
from parity.report.runs import exit_status_lines, result_lines, summary_lines, uncommitted_golden_lines
from parity.run.result import RunResult
from parity.run.summary import RunSummary
from parity.workspace.root import Workspace
from parity.workspace.rows import row_path

_MARKS = {"fail": "❌", "not-run": "➖", "pass": "✅"}


def run_markdown(summary: RunSummary) -> str:
    """Return the summary. The targets that decide the exit status come first, in case the end has to be cut."""
    counts = (sum(result.verdict == verdict for result in summary.results) for verdict in ("pass", "fail", "not-run"))
    lines = ["## parity run: {} passed, {} failed, {} not run".format(*counts), ""]
    remarks = [*summary_lines(summary), *exit_status_lines(summary, offers_only=True)]
    lines += [f"- {code(remark)}" for remark in remarks if not remark.endswith(" not run")]
    lines += [
        f"- The exit status is {summary.exit_status}.",
        "",
        "| Row | Target | Verdict | Detail |",
        "|---|---|---|---|",
    ]
    for result in sorted(summary.results, key=lambda each: (_is_fine(summary, each), list(_MARKS).index(each.verdict))):
        detail = "<br>".join(code(line.strip()) for line in result_lines(result))
        verdict = f"{_MARKS[result.verdict]} {result.verdict}"
        if result.verdict == "pass" and result.stored and result.stored.receipt.partial:
            verdict = f"{_MARKS['not-run']} pass, which does not count for the whole target"
        lines.append(f"| {code(result.row)} | {code(result.target or '')} | {verdict} | {detail} |")
    return "\n".join(lines) + "\n"


def run_annotations(workspace: Workspace, summary: RunSummary) -> Iterator[str]:
    """Yield an error for each result that makes the job fail."""
    at_fault = [result for result in summary.results if not _is_fine(summary, result)]
    if not at_fault and summary.exit_status == CANNOT_RUN:
        at_fault = [result for result in summary.results if result.verdict == "not-run"]
    for result in at_fault:
        if result.stored and result.verdict == "fail":
            message = first_failure(result.stored.receipt.judgement)
        else:
            message = "\n".join(result_lines(result))
        title = " ".join(filter(None, ("parity:", result.row, result.target)))
        file = actions.checkout_path(workspace.root / row_path(result.row))
        yield actions.annotation("error", message, file=file, title=title)
    for line in uncommitted_golden_lines(summary):
        yield actions.annotation("error", line, title="parity: a golden is not committed")


def _is_fine(summary: RunSummary, result: RunResult) -> bool:
    return result.exit_status(allow_known=summary.allow_known) == OK
