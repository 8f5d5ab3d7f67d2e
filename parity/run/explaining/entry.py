"""The entry point of `parity explain`: it finds the run to explain and the last pass to compare it with."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from parity.engines.gpu import find_gpu
from parity.errors import BadInput, CannotRun
from parity.explain.causes import Explanation
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.reference.dequantized.model import reference_for
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.state import open_findings
from parity.review.policy.symptoms import is_same_failure
from parity.run.build import Builds
from parity.run.explaining.reported import explain_reported
from parity.run.measure import LoadedTarget
from parity.run.pipeline import make_receipt
from parity.store.ledger import receipts
from parity.store.ledger.compare import Difference, differences
from parity.store.ledger.index import Ledger
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.job import RunOptions
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.row import Backend
from parity.store.workspace.items import digest_at
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job, read_model_row


@dataclass(frozen=True, slots=True)
class ExplainOptions:
    """What an explanation may run."""

    reference: bool = True
    engine: bool = True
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
    return explain_run(log, whole_receipt(log, stored, options), options)


def _job(workspace: Workspace, run: Receipt, options: ExplainOptions) -> JobSpec:
    run_options = RunOptions(weights=options.weights, engine_folder=options.engine_folder)
    return read_job(workspace, run.row, run.target, run_options)


def whole_receipt(log: WorkingEventLog, stored: StoredReceipt, options: ExplainOptions) -> StoredReceipt:
    """Return a receipt with its outputs. For an abridged one that is the ledger's, or else that of a new run."""
    run, workspace = stored.receipt, log.workspace
    if not run.abridges:
        return stored
    if any(entry.id == run.abridges for entry in Ledger(workspace).history(run.row, run.target)):
        return receipts.find(workspace, run.abridges)
    abridged = f"the committed receipt of {run.row} {run.target} is abridged, and has no outputs to explain"
    if not options.engine:
        raise BadInput(f"{abridged}. Leave out --offline, or run it again: {_run(run.row, run.target)}.")
    again = receipts.to_stored(make_receipt(Builds().built(_job(workspace, run, options))))
    if again.receipt.verdict != run.verdict:
        raise BadInput(f"{abridged}. A new run here gives the verdict {again.receipt.verdict}.")
    return again


def explain_run(log: WorkingEventLog, stored: StoredReceipt, options: ExplainOptions) -> Explanation:
    """Explain the run of one whole receipt."""
    workspace, run = log.workspace, stored.receipt
    row_name, target, row = run.row, run.target, read_model_row(workspace, run.row)
    loaded, items = LoadedTarget.load(_job(workspace, run, options)), row_items(workspace, row_name, row)
    if run.inputs.get(key := Key.of("oracle", row_name)) != items[key].digest:
        raise BadInput(f"the oracle has changed since run {stored.id[:12]}. Run it again: {_run(row_name, target)}.")
    key = Key.of("quantized", row_name, target)
    if run.outputs and run.inputs.get(key) != digest_at(items, key):
        raise BadInput(f"its golden has changed since run {stored.id[:12]}. Run it again: {_run(row_name, target)}.")

    result = Explanation(row_name, target, stored.id, run.verdict, _finding(log, stored))
    _compare_with_last_pass(workspace, run, result)
    # A receipt from another kind of machine, or for another target by this name, cannot be repeated here.
    is_repeatable = run.inputs.get(key := Key.of("target", row_name, target)) == items[key].digest
    has_weights = options.reference and row.model.files and loaded.oracle.golden.origin != "trusted"
    runners = Runners(
        reference_for(loaded.job, _reference_backend(run)) if has_weights else None,
        loaded.engine if options.engine and is_repeatable else None,
    )
    if not has_weights:
        result.notes.append("The reference was not run, so only the receipt and the stored fingerprints were used.")
    if not explain_reported(loaded, run, runners, result):
        find_causes(RecordedRun.of(loaded.oracle, loaded.target, run), runners, result)
    return result


def _reference_backend(run: Receipt) -> Backend:
    """Return the run's own backend if this machine has it, since a large model is far too slow on a CPU."""
    if run.backend == "cpu":
        return "cpu"
    try:
        find_gpu(run.backend)
    except CannotRun:
        return "cpu"
    return "rocm" if run.backend == "rocm" else "cuda"


def _run(row: str, target: str) -> str:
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
    failed = [
        receipts.find(log.workspace, entry.id) for entry in [each for each in history if each.verdict == "fail"][-1:]
    ]
    for state in open_findings(log, row, target):
        held = (log.receipt(state.finding.id, failure.receipt) for failure in state.finding.failures)
        failed += filter(None, held)
    if failed:
        return max(failed, key=lambda stored: datetime.fromisoformat(stored.receipt.created).timestamp())
    if not history:
        raise BadInput(f"{row} {target} has no run to explain. Make one: {_run(row, target)}.")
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
