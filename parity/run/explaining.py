"""`parity explain`: finding the runs to explain, the last pass to compare with, and what may be run again."""

import dataclasses
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from parity.engines.devices import backend_here
from parity.errors import BadInput, CannotRun
from parity.explain.causes import Explanation, changed_code, changed_setting
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.reference.dequantized.model import reference_for
from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.state import open_findings
from parity.review.policy.symptoms import alike_groups, is_same_failure
from parity.run.build import Builds
from parity.run.measure import LoadedTarget
from parity.run.pipeline import make_receipt
from parity.run.uncommitted import has_only_reported_ids, reference_margins, uncommitted_target
from parity.store.host.words import token
from parity.store.ledger import receipts
from parity.store.ledger.compare import Difference, differences
from parity.store.ledger.index import Ledger
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.job import RunOptions
from parity.store.records.judgement import Cause, ReferenceMargin
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.trace import Trace
from parity.store.workspace.items import digest_at
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_model_row


@dataclass(frozen=True, slots=True)
class ExplainOptions:
    """What an explanation may run."""

    offline: bool = False
    """Whether neither the reference nor the engine may run."""
    weights: Path | None = None
    engine_folder: Path | None = None
    """Where the engine's program starts, if that is not the workspace."""


def explain(
    workspace: Workspace, row_name: str, target: str | None, options: ExplainOptions, receipt: str | None = None
) -> Explanation:
    """Explain the target's latest failure, or its latest run if it never failed. Nothing is recorded."""
    read_model_row(workspace, row_name)
    log, given = WorkingEventLog(workspace), receipts.find(workspace, receipt) if receipt else None
    target = target or (given.receipt.target if given else _only_failing(log, row_name))
    read_job(workspace, row_name, target)
    stored = given or _latest(log, row_name, target)
    run = stored.receipt
    if (run.row, run.target) != (row_name, target):
        raise BadInput(f"receipt {stored.id[:12]} is a run of {run.row} {run.target}, not of {row_name} {target}.")
    return _explain_run(log, _whole_receipt(log, stored, options), options)


def _job(workspace: Workspace, run: Receipt, options: ExplainOptions) -> JobSpec:
    run_options = RunOptions(weights=options.weights, engine_folder=options.engine_folder)
    return read_job(workspace, run.row, run.target, run_options)


def _whole_receipt(log: WorkingEventLog, stored: StoredReceipt, options: ExplainOptions) -> StoredReceipt:
    """Return a receipt with its outputs. For an abridged one that is the ledger's, or else that of a new run."""
    run, workspace = stored.receipt, log.workspace
    if not run.abridges:
        return stored
    if any(entry.id == run.abridges for entry in Ledger(workspace).history(run.row, run.target)):
        return receipts.find(workspace, run.abridges)
    abridged = f"the committed receipt of {run.row} {run.target} is abridged, and has no outputs to explain"
    if options.offline:
        raise BadInput(f"{abridged}. Leave out --offline, or run it again: {_run_command(run.row, run.target)}.")
    again = receipts.to_stored(make_receipt(Builds().built(_job(workspace, run, options))))
    if again.receipt.verdict != run.verdict:
        raise BadInput(f"{abridged}. A new run here gives the verdict {again.receipt.verdict}.")
    return again


def _explain_run(log: WorkingEventLog, stored: StoredReceipt, options: ExplainOptions) -> Explanation:
    """Explain the run of one whole receipt."""
    workspace, run = log.workspace, stored.receipt
    row_name, target, row = run.row, run.target, read_model_row(workspace, run.row)
    if causes := run.judgement.stage_causes:  # the run had the server at hand, and found these itself
        result = Explanation(row_name, target, stored.id, run.verdict, _finding(log, stored))
        _compare_with_last_pass(workspace, run, result)
        result.rank([*causes, *changed_setting(result.differences), *changed_code(result.differences)])
        return result
    loaded, items = LoadedTarget.load(_job(workspace, run, options)), row_items(workspace, row_name, row)
    key = Key.of("oracle", row_name)
    if run.inputs.get(key) != items[key].digest:
        raise BadInput(
            f"the oracle has changed since run {stored.id[:12]}. Run it again: {_run_command(row_name, target)}."
        )
    key = Key.of("quantized", row_name, target)
    if run.outputs and run.inputs.get(key) != digest_at(items, key):
        raise BadInput(
            f"its golden has changed since run {stored.id[:12]}. Run it again: {_run_command(row_name, target)}."
        )

    result = Explanation(row_name, target, stored.id, run.verdict, _finding(log, stored))
    _compare_with_last_pass(workspace, run, result)
    # A receipt from another kind of machine, or for another target by this name, cannot be repeated here.
    key = Key.of("target", row_name, target)
    is_repeatable = run.inputs.get(key) == items[key].digest
    has_weights = not options.offline and row.model.files and loaded.oracle.golden.origin != "trusted"
    runners = Runners(
        reference_for(loaded.job, backend_here(run.backend)) if has_weights else None,
        loaded.engine if is_repeatable and not options.offline else None,
    )
    if not has_weights:
        result.notes.append("The reference was not run, so only the receipt and the stored fingerprints were used.")
    if not _explain_reported(loaded, run, runners, result):
        find_causes(RecordedRun.of(loaded.oracle, loaded.target, run), runners, result)
    return result


def _run_command(row: str, target: str) -> str:
    return f"`parity run {row} --target {target}`"


def _only_failing(log: WorkingEventLog, row: str) -> str:
    latest = Ledger(log.workspace).latest().values()
    failing = {entry.target for entry in latest if entry.row == row and entry.verdict == "fail"}
    failing |= {state.finding.target for state in open_findings(log, row)}
    if len(failing) != 1:
        which = f"{', '.join(sorted(failing))} are all failing" if failing else f"no target of {row} is failing"
        raise BadInput(f"{which}. Name one with --target.")
    return failing.pop()


def _latest(log: WorkingEventLog, row: str, target: str) -> StoredReceipt:
    """Return the latest failure, or else the latest run. A fresh clone has receipts only in its findings."""
    history = Ledger(log.workspace).history(row, target)
    failures = [entry for entry in history if entry.verdict == "fail"]
    failed = [receipts.find(log.workspace, entry.id) for entry in failures[-1:]]
    for state in open_findings(log, row, target):
        held = (log.receipt(state.finding.id, failure.receipt) for failure in state.finding.failures)
        failed += filter(None, held)
    if failed:
        return max(failed, key=lambda stored: datetime.fromisoformat(stored.receipt.created).timestamp())
    if not history:
        raise BadInput(f"{row} {target} has no run to explain. Make one: {_run_command(row, target)}.")
    return receipts.find(log.workspace, history[-1].id)


def _finding(log: WorkingEventLog, stored: StoredReceipt) -> str | None:
    findings = [state.finding for state in open_findings(log, stored.receipt.row, stored.receipt.target)]
    holding = [each for each in findings if each.holds(stored.id)]
    alike = [each for each in findings if stored.receipt.verdict == "fail" and is_same_failure(each, stored.receipt)]
    return next((each.id for each in holding + alike), None)


def _compare_with_last_pass(workspace: Workspace, run: Receipt, result: Explanation) -> None:
    history = Ledger(workspace).history(run.row, run.target)
    at = next((number for number, entry in enumerate(history) if entry.id == result.receipt), len(history))
    earlier, later = ([each for each in part if each.verdict == "pass"] for part in (history[:at], history[at + 1 :]))
    if later and run.verdict == "fail":
        result.notes.append(f"The target has passed since, in run {later[-1].id[:12]}.")
    if passes := earlier[-1:] or later[:1]:
        result.last_pass = passes[0].id
        found = differences(receipts.find(workspace, passes[0].id).receipt, run)
        result.differences = [each for each in found if each.name != "verdict" and not _is_commit(each)]


def _is_commit(difference: Difference) -> bool:
    """Return whether a difference only says that the same source has since been committed."""
    return difference.section == "source" and difference.name == "dirty"


def _explain_reported(loaded: LoadedTarget, run: Receipt, runners: Runners, result: Explanation) -> bool:
    """Fill in the result's causes, and return whether that could be done from the margins and the built-in cases.

    This is for a row whose golden is only published IDs, so its reference is computed here.
    """
    judgement = run.judgement
    codes = {problem.code for problem in judgement.problems if not problem.code.startswith("built-in-")}
    if not has_only_reported_ids(loaded) or run.verdict != "fail" or codes - {"divergence"}:
        return False
    try:
        margins = [each for each in judgement.margins if each.target == run.target]
        if runners.reference and not margins:
            margins = reference_margins(loaded, judgement, with_reports=False)
        causes = _built_in_causes(loaded, run, runners, result)
    except CannotRun as error:
        result.note_unchecked(f"Could not tell whether this is rounding, which takes the weights: {error}")
        return False
    if margins:
        causes.append(_by_margin(max(margins, key=lambda each: each.gap / each.limit)))
    if judgement.uncommitted and not (judgement.uncommitted.problems or judgement.uncommitted.inconclusive):
        result.notes.append("The same run passed the built-in cases, against a reference that is not committed.")
    if causes:
        result.rank([*causes, *changed_setting(result.differences), *changed_code(result.differences)])
    return bool(causes)


def _built_in_causes(loaded: LoadedTarget, run: Receipt, runners: Runners, result: Explanation) -> list[Cause]:
    stored, judgement = run.uncommitted, run.judgement.uncommitted
    if not (stored and judgement and judgement.problems and runners.reference):
        return []
    built_in = uncommitted_target(loaded, stored.suite)
    trace = Trace.restored(stored)
    recorded = RecordedRun(built_in.oracle, built_in.target, trace.outputs, judgement, trace.scores)
    find_causes(recorded, dataclasses.replace(runners, engine=runners.engine and built_in.engine), result)
    return result.causes


def _by_margin(found: ReferenceMargin) -> Cause:
    """Return the cause that the widest margin shows."""
    expected, actual = token(found.expected, found.expected_text), token(found.actual, found.actual_text)
    where, is_ahead = f"prompt {found.prompt}, position {found.position}", found.margin >= 0
    side = "above" if is_ahead else "below"
    evidence = f"in float32 the golden's {expected} is {abs(found.margin):.3g} nats {side} {actual}"
    if found.gap > abs(found.margin):
        evidence += f", and a third token is {found.gap:.3g} nats above the lower of them"
    evidence += f". Rounding in {found.dtype} can overturn up to {found.limit:.2g} nats there"
    if found.is_rounding:
        evidence += ". A small fault could flip the same tie, and IDs alone would not show it"
        return Cause("rounding", "the failure is a near-tie, which rounding can flip", evidence, where, "anchor")
    if is_ahead:
        return Cause("unknown", "the failure is not rounding, and the IDs do not show its cause", evidence, where)
    summary = "the failure is not rounding: the golden is not what the pinned model gives in float32"
    return Cause("artifact", summary, evidence, where, "anchor")


@dataclass(frozen=True, slots=True)
class SharedCause:
    explanation: Explanation
    """That of the first finding."""
    findings: list[str]


@dataclass(frozen=True, slots=True)
class GroupExplanation:
    causes: list[SharedCause] = field(default_factory=list)
    unexplained: dict[str, str] = field(default_factory=dict)
    """Why each of these findings could not be explained."""


def explain_findings(workspace: Workspace, names: list[str], options: ExplainOptions) -> GroupExplanation:
    """Sort findings by the cause that their receipts alone suggest, and explain the first of each sort in full."""
    log, result = WorkingEventLog(workspace), GroupExplanation()
    offline = dataclasses.replace(options, offline=True)
    sorts: dict[object, list[tuple[Finding, StoredReceipt]]] = {}
    for number, group in enumerate(alike_groups(map(log.finding, dict.fromkeys(names)))):
        for finding in group:
            try:
                stored = _failure_of(log, finding, options)
                first = _explain_run(log, stored, offline).causes[0]
            except (BadInput, CannotRun) as error:
                result.unexplained[finding.id] = str(error)
                continue
            # That two causes are unknown says nothing for their being the same, so those must also look alike.
            sort = (first.cause, first.blame, number if first.cause == "unknown" else None)
            sorts.setdefault(sort, []).append((finding, stored))
    if not sorts:
        raise BadInput(next(iter(result.unexplained.values())))
    for members in sorts.values():
        finding, stored = members[0]
        explanation = dataclasses.replace(_explain_run(log, stored, options), finding=finding.id)
        result.causes.append(SharedCause(explanation, [each.id for each, _ in members]))
    return result


def _failure_of(log: WorkingEventLog, finding: Finding, options: ExplainOptions) -> StoredReceipt:
    if (stored := log.receipt(finding.id, finding.first.receipt)) is None:
        raise BadInput(f"the receipt of {finding.id} is missing. Restore it from git.")
    return _whole_receipt(log, stored, options)


def cause_beyond_rounding(loaded: LoadedTarget, receipt: Receipt) -> str | None:
    """Return the likeliest cause of a run's differences from the oracle, or None if that is rounding."""
    result = Explanation(receipt.row, receipt.target, "", receipt.verdict)
    find_causes(RecordedRun.of(loaded.oracle, loaded.target, receipt), Runners(), result)
    first = result.causes[0]
    return None if first.cause == "rounding" else f"{first.summary} ({first.cause})"
