"""The results of `run`, `reproduce` and `ingest`: as text, as JSON and for GitHub Actions."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from parity.cli.report.result import ResultView
from parity.errors import CANNOT_RUN, FAILED, OK
from parity.run.again import EarlierRun
from parity.run.forget import ForgetResult
from parity.run.result import RunResult, RunSummary
from parity.store.host import actions
from parity.store.host.actions import code
from parity.store.host.words import age, count, indented
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.receipt import Source
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_path

_CONCLUSIONS = {
    "predates": "the same failure: it predates the change",
    "differs": "it failed there too, but differently",
    "introduced": "it passed there: the failure came with the change",
    "fixed": "it failed there: the change fixes it",
    "passes": "it passed there too",
    "unknown": "could not run there, so it is unknown whether a failure is older than the change",
}
_MARKS = {"fail": "❌", "not-run": "➖", "pass": "✅"}


def result_lines(result: RunResult, *, verbose: bool = False) -> Iterator[str]:
    """Describe one run: its verdict, its receipt, what it did to the findings, and what to do next."""
    if result.stored is None:
        name = " ".join(filter(None, (result.row, result.target)))
        first, *rest = indented(str(result.reason))
        yield from (f"{'ERROR' if result.bad_input else 'NOT-RUN':<7} {name}: {first.strip()}", *rest)
        return
    first, *rest = ResultView(result.stored.receipt).lines("verbose" if verbose else "brief")
    if result.stale:
        yield f"{'STALE':<7} {result.row} {result.target}: it passed, but not on what is here now"
        yield f"  changed since: {', '.join(result.stale)}"
        yield f"  receipt {result.stored.id[:12]}, of {_tested(result.stored.receipt.source)}"
        return
    yield first + (f" (historical: it ran {age(result.stored.receipt.created)})" if result.historical else "")
    yield from rest
    if result.not_reused:
        yield f"  not resumed: {result.not_reused}"
    if result.reason:
        yield f"  {result.reason}"
    if result.unsaved:
        yield f"  NOT SAVED: {result.unsaved}. Run it again where parity can write."
    else:
        yield f"  receipt {result.stored.id[:12]}, of {_tested(result.stored.receipt.source)}"
    yield from (f"  {line}" for line in _finding_lines(result))
    if result.verdict == "fail":
        yield from (f"  {line}" for line in _advice_lines(result, result.stored))


def _finding_lines(result: RunResult) -> Iterator[str]:
    outcome = result.outcome
    if outcome.failure == "known":
        yield f"known failure: the same as finding {outcome.finding}"
    elif outcome.joined:
        yield f"changed failure of a flaky target, which joins finding {outcome.finding}"
    elif outcome.returned:
        yield f"the failure of {outcome.finding} counts as having come back, since {outcome.returned}."
        yield "Fix it again, or have a new diagnosis approved."
    elif outcome.failure:
        kind = "new failure" if outcome.failure == "new" else "changed failure, not that of an open finding"
        unrecorded = "no finding was recorded" + ("" if result.unsaved else " (--no-record)")
        yield f"{kind}: {f'opened finding {outcome.finding}' if outcome.finding else unrecorded}"
    if outcome.tally and outcome.tally.flaky:
        yield f"flaky: {outcome.tally.failures} of {outcome.tally.tries} tries have failed"
    for name in outcome.closed:
        yield f"closed finding {name} as fixed. Commit findings/{name}/."
    for name, reason in outcome.not_closed.items():
        yield f"finding {name} stays open: {reason}"


def _advice_lines(result: RunResult, stored: StoredReceipt) -> Iterator[str]:
    """Give the next command after a failure. `explain` needs some output to work from."""
    receipt, outcome, target = stored.receipt, result.outcome, f"{result.row} --target {result.target}"
    if outcome.failure == "known" or outcome.returned or outcome.joined:
        yield f"next: parity status {result.row}"
        return
    if result.unsaved:
        return
    if receipt.outputs:
        yield f"next: parity explain {target}"
    else:
        yield f"next: parity show {stored.id[:12]}"
    if outcome.failure:
        yield f"only experimenting? `parity forget {target}` takes this failure out of the status"


def baseline_lines(baseline: EarlierRun) -> Iterator[str]:
    receipt = f" (receipt {baseline.stored.id[:12]})" if baseline.stored else ""
    yield f"  at {baseline.ref}: {_CONCLUSIONS[baseline.conclusion]}{receipt}"
    if baseline.reason:
        yield from indented(baseline.reason, "    ")


def summary_lines(summary: RunSummary) -> Iterator[str]:
    """Sum up a whole command, leaving out what a single result has already made plain."""
    if len(summary.results) != 1:
        yield _totals(summary)
    yield from _remarks(summary)


def _totals(summary: RunSummary) -> str:
    counts = Counter(result.verdict for result in summary.results)
    return f"{counts['pass']} passed, {counts['fail']} failed, {counts['not-run']} not run"


def _remarks(summary: RunSummary) -> Iterator[str]:
    if any(result.historical or result.not_reused for result in summary.results):
        yield ", ".join(f"{number} {kind.replace('_', ' ')}" for kind, number in _freshness(summary).items())
    is_plain = [result.verdict for result in summary.results] == ["fail"] and summary.exit_status == FAILED
    for row, status in summary.rows.items():
        if status == "failing" and not is_plain:
            yield f"row {row} is failing. Next step: parity status {row}"
    for result in summary.results:
        if result.missing == "required":
            yield f"{result.row} {result.target} had to run here, and gave no verdict that counts"
        for name in result.outcome.mended if summary.allow_known else ():
            record = "closing" if result.stored and result.stored.receipt.approvals else "pass"
            yield (
                f"finding {name} seems fixed, but its {record} is not committed, so it would still excuse the bug. "
                f"Run `parity run {result.row} --target {result.target}` or ingest this receipt, and commit findings/."
            )
    yield from uncommitted_golden_lines(summary)
    if summary.self_reviewed:
        yield "self-reviewed: this workspace lets an author approve their own work"


def uncommitted_golden_lines(summary: RunSummary) -> Iterator[str]:
    for path in summary.uncommitted_goldens:
        yield (
            f"{path} is not committed, so nothing holds the quantized files to their hashes. "
            "Run the target in your own checkout, and commit that folder."
        )


def exit_status_lines(summary: RunSummary, *, offers_only: bool) -> Iterator[str]:
    """Explain an exit status of 1 that no run of this command has caused. `offers_only` says that it has `--only`."""
    if summary.exit_status != FAILED or summary.allow_known or any(each.verdict == "fail" for each in summary.results):
        return
    ran = {(result.row, result.target) for result in summary.results}
    failing = [(row, target) for row, targets in summary.failing_targets.items() for target in targets]
    if own := [" ".join(each) for each in failing if each in ran]:
        advice = "`parity status` gives the next step"
        yield f"exit status 1: an earlier failure of {', '.join(own)} still stands. {advice}"
    elif others := [" ".join(each) for each in failing]:
        which = "another target is" if len(others) == 1 else "other targets are"
        advice = ". To count only what ran here, pass --only" if offers_only else ""
        here = "nothing failed here" if any(each.verdict == "pass" for each in summary.results) else "nothing could run"
        yield f"exit status 1: {here}, but {which} failing: {', '.join(others)}{advice}"


def forget_lines(row: str, target: str, result: ForgetResult) -> Iterator[str]:
    yield from (f"discarded {finding}, which is now in .parity/discarded/" for finding in result.discarded)
    if result.failures:
        yield f"set aside {count(len(result.failures), 'failing run')}. Latest: parity show {result.failures[-1][:12]}"
    if result.contradicted_pass:
        yield f"the pass {result.contradicted_pass[:12]} no longer counts, since the same build failed after it"
    yield from result.kept.values()
    if not (result.discarded or result.failures or result.kept):
        yield "there was no failure to forget"
    yield f"{row} {target} is {'not run' if result.status == 'not-run' else result.status}"


def missing_warnings(summary: RunSummary) -> Iterator[str]:
    """Warn of each target that could be expected to run, did not, and still leaves the exit status 0."""
    for result in summary.results:
        if result.missing == "expected" and result.exit_status(allow_known=False) == OK:
            yield (
                f"{result.row} {result.target} did not run, although its device is here. Nothing was checked for it. "
                "To make that exit 3, pass --require BACKEND or set `required = true` on the target."
            )


def _freshness(summary: RunSummary) -> dict[str, int]:
    ran = [result.historical for result in summary.results if result.verdict != "not-run"]
    return {"fresh": ran.count(False), "historical": ran.count(True), "not_run": len(summary.results) - len(ran)}


def summary_json(summary: RunSummary, baselines: dict[RunResult, EarlierRun] | None = None) -> dict[str, Any]:
    results = []
    for result in summary.results:
        entry: dict[str, Any] = {
            "row": result.row,
            "target": result.target,
            "verdict": result.verdict,
            "row_status": summary.rows[result.row],
            "receipt": result.stored and result.stored.id,
            "finding": result.outcome.finding,
            "failure": result.outcome.failure,
            "closed": result.outcome.closed,
            "reason": result.reason,
            "lost": result.lost,
            "missing": result.missing,
            "stale": result.stale,
            "unsaved": result.unsaved,
            "historical": result.historical,
            "not_reused": result.not_reused,
        }
        entry |= ResultView(result.stored.receipt).json() if result.stored else {"against": None, "prompts": []}
        if baseline := (baselines or {}).get(result):
            entry["baseline"] = _baseline_json(baseline)
        results.append(entry)
    return {"results": results, "counts": _freshness(summary), "self_reviewed": summary.self_reviewed}


def _baseline_json(baseline: EarlierRun) -> dict[str, Any]:
    return {
        "ref": baseline.ref,
        "commit": baseline.commit,
        "verdict": baseline.stored.receipt.verdict if baseline.stored else "not-run",
        "conclusion": baseline.conclusion,
        "receipt": baseline.stored and baseline.stored.id,
        "reason": baseline.reason,
    }


def _tested(source: Source | None) -> str:
    """Name the commit that a run tested."""
    if source is None or source.revision is None:
        return "sources that are in no commit"
    return f"commit {source.revision[:10]}{' with uncommitted changes' * source.dirty}"


def run_markdown(summary: RunSummary) -> str:
    """Return the summary. The targets that decide the exit status come first, in case the end has to be cut."""
    remarks = [*_remarks(summary), *exit_status_lines(summary, offers_only=True)]
    lines = [f"## parity run: {_totals(summary)}\n", *(f"- {code(remark)}" for remark in remarks)]
    lines.append(f"- The exit status is {summary.exit_status}.\n")
    lines += ["| Row | Target | Verdict | Detail |", "|---|---|---|---|"]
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
            message = ResultView(result.stored.receipt).first_failure
        else:
            message = "\n".join(result_lines(result))
        title = " ".join(filter(None, ("parity:", result.row, result.target)))
        file = actions.checkout_path(workspace.root / row_path(result.row))
        yield actions.annotation("error", message, file=file, title=title)
    for line in uncommitted_golden_lines(summary):
        yield actions.annotation("error", line, title="parity: a golden is not committed")


def _is_fine(summary: RunSummary, result: RunResult) -> bool:
    return result.exit_status(allow_known=summary.allow_known) == OK
