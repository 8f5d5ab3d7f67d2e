"""The result of `parity check`, `audit` or `soak`, as text, as JSON and as a web page."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from parity.cli.report.explain import cause_lines, explanation_json
from parity.cli.report.result import ResultView
from parity.cli.report.runs import summary_json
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
    entry["causes"] = explanation_json(result.explanation)["causes"] if result.explanation else []
    entry["quality"] = entry.get("quality") or result.agreement
    if not result.stored.receipt.judgement.prompts and len(entry["stage_details"]) == 1:
        entry |= next(iter(entry["stage_details"].values()))
    entry |= {"engine": result.job.target.engine, "dtype": result.job.target.dtype}
    return printed | {"saved": saved and str(saved)}


def check_page(result: CheckResult) -> str:
    from parity.cli.report.data import prompt_details
    from parity.cli.report.page import templates

    job, receipt = result.job, result.stored.receipt
    return (
        templates()
        .get_template("check.html")
        .render(
            receipt=receipt,
            command=receipt.command[1] if receipt.command[1:] else "check",
            facts=_facts(result),
            status=_STATUSES[result.run.verdict],
            quality=quality_text(result),
            causes=result.explanation.causes if result.explanation else [],
            details=prompt_details(job.workspace, job.row, receipt),
        )
    )


def _facts(result: CheckResult) -> dict[str, str]:
    """Return what a reader needs in order to know which engine this was, and how it was set up."""
    target, pin = result.job.target, result.job.row.model
    facts = {"model": pin.repo or pin.path, "address": target.url, **result.stored.receipt.identity.runtime}
    if result.server:
        facts["default settings"] = ", ".join(f"{name}={value}" for name, value in result.server.facts.sampler.items())
    facts |= {"quantized weights": target.quantized, "KV cache": target.kv_cache, "--sampler": str(target.sampler)}
    return {name.replace("_", " "): str(value) for name, value in facts.items() if value not in (None, "")}
