"""The result of `parity check`, as text, as JSON and as a web page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.cli.report.explain import cause_lines, explanation_json
from parity.cli.report.result import ResultView
from parity.cli.report.runs import summary_json
from parity.explain.causes import Explanation
from parity.run.check.entry import CheckResult
from parity.run.result import RunSummary
from parity.run.status.overview import Status
from parity.store.records.judgement import Verdict

_STATUSES: dict[Verdict, Status] = {"pass": "passing", "fail": "failing", "not-run": "not-run"}


def check_lines(result: CheckResult, *, verbose: bool = False) -> Iterator[str]:
    yield from ResultView(result.stored.receipt).lines("verbose" if verbose else "brief")
    if not result.stored.receipt.judgement.quality and (quality := quality_text(result)):
        yield f"  quality: {quality}"
    if result.explanation:
        yield from cause_lines(result.explanation)
        yield from result.explanation.notes if verbose else result.explanation.unchecked
    if any(problem.code == "no-logprobs" for problem in result.stored.receipt.judgement.problems):
        yield "If this engine gives only token IDs, check it again with --no-logprobs."


def quality_text(result: CheckResult) -> str:
    kl, top1 = result.agreement.kl, result.agreement.top1
    if top1 is None:
        return ""
    return f"the same token at {top1:.1%} of positions" + ("" if kl is None else f", KL divergence {kl:.2g} nats")


def saved_lines(result: CheckResult, path: Path) -> Iterator[str]:
    yield f"saved as {path}, with its golden in goldens/{path.stem}/. Commit models/, goldens/, specs/ and findings/."
    yield f"next: parity run {path.stem} --target {result.job.target_name}"


def check_json(result: CheckResult, saved: Path | None) -> dict[str, Any]:
    """Return what `run --json` prints, with each result's causes and quality."""
    rows = {result.job.row_name: _STATUSES[result.run.verdict]}
    printed = summary_json(RunSummary([result.run], rows, {}, self_reviewed=False, must_run="each target"))
    [entry] = printed["results"]
    entry["causes"] = _causes_json(result.explanation)
    entry["quality"] = entry.get("quality") or result.agreement
    entry |= {"engine": result.job.target.engine, "dtype": result.job.target.dtype}
    return printed | {"saved": saved and str(saved)}


def _causes_json(explanation: Explanation | None) -> Any:
    return explanation_json(explanation)["causes"] if explanation else []


def check_page(result: CheckResult) -> str:
    from parity.cli.report.data import prompt_details
    from parity.cli.report.page import templates

    job, receipt = result.job, result.stored.receipt
    return (
        templates()
        .get_template("check.html")
        .render(
            receipt=receipt,
            status=_STATUSES[result.run.verdict],
            quality=quality_text(result),
            causes=result.explanation.causes if result.explanation else [],
            details=prompt_details(job.workspace, job.row, receipt),
        )
    )
