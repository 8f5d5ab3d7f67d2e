"""Taking in receipts that were made on another machine."""

from dataclasses import replace
from pathlib import Path

from parity.errors import BadInput, CannotRun
from parity.run.record import RunPolicy, record
from parity.run.result import RunResult
from parity.run.status.staleness import Staleness
from parity.store.host.console import note
from parity.store.ledger import receipts
from parity.store.ledger.index import ReceiptSummary
from parity.store.ledger.receipts import Origin, StoredReceipt
from parity.store.records.labels import Label
from parity.store.records.receipt import Receipt
from parity.store.workspace import outputs
from parity.store.workspace.images import image_of, with_image
from parity.store.workspace.items import inputs_of
from parity.store.workspace.job import JobSpec
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.rows import read_job


def ingest(workspace: Workspace, paths: list[Path], policy: RunPolicy) -> list[RunResult]:
    """Record the receipts in some files or folders. All are checked before any is taken in."""
    files = [file for path in paths for file in (sorted(path.rglob("*.json")) if path.is_dir() else [path])]
    if not files:
        raise BadInput(f"there are no receipts in {', '.join(map(str, paths))}.")
    checked = {stored.id: (stored, origin) for stored, origin in (_check(workspace, file) for file in files)}
    outputs.remember(workspace, files)
    oldest_first = sorted(checked.values(), key=lambda each: each[0].receipt.created)
    results = []
    for stored, origin in oldest_first:
        is_doubtful_pass = origin == "unjudged" and stored.receipt.verdict == "pass"
        own_policy = replace(policy, findings=False) if is_doubtful_pass else policy
        results.append(record(workspace, stored, own_policy, origin))
    staleness = Staleness(workspace)
    return [replace(result, stale=_changes_since(workspace, staleness, result)) for result in results]


def _changes_since(workspace: Workspace, staleness: Staleness, result: RunResult) -> list[str]:
    if result.stored is None or result.verdict != "pass" or result.stored.receipt.scope == "trial":
        return []
    run = ReceiptSummary.of(result.stored.id, result.stored.receipt)
    job = read_job(workspace, run.row, run.target)
    return staleness.changes(job, row_items(workspace, run.row, job.row), run)


def _check(workspace: Workspace, path: Path) -> tuple[StoredReceipt, Origin]:
    """A receipt for the goldens that are here is judged again. One for other goldens cannot be, and stays stale."""
    stored = receipts.read(path)
    receipt = stored.receipt
    try:
        job = read_job(workspace, receipt.row, receipt.target)
        items = row_items(workspace, job.row_name, job.row)
        if receipt.inputs != inputs_of(items, receipt.row, receipt.target, receipt.identity.platform):
            return stored, "unjudged"
        flaw = _misstated(job, receipt) or kind_of(job.row).why_receipt_is_invalid(job, receipt)
    except CannotRun as error:
        note(f"{path} cannot be judged again here, so it stays stale: {error}")
        return stored, "unjudged"
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    if flaw:
        claim = "claims a pass that it does not show" if receipt.verdict == "pass" else "was edited"
        raise BadInput(f"{path} {claim}: {flaw}. Nothing was taken in.")
    return stored, "elsewhere"


def _misstated(job: JobSpec, receipt: Receipt) -> str | None:
    """Return what is wrong with the parts of a receipt that every kind of row has."""
    target = job.target
    differing = {*with_image(receipt, None, *image_of(receipt.identity)).labels} ^ {*receipt.labels}
    if any(Label.of(label) is Label.IMAGE for label in differing):
        return "its labels name another image than the one that it ran in"
    if receipt.verdict != "pass":
        return None
    if (receipt.engine, receipt.backend, receipt.dtype) != (target.engine, target.backend, target.dtype):
        return f"it ran {receipt.engine} on {receipt.backend} in {receipt.dtype}, which is not the target {job}"
    if (device := receipt.identity.device.get("type", target.backend)) != target.backend:
        return f"it ran on a {device} device"
    if target.reported_by or receipt.failed_tries or receipt.identity.weights == "wrong":
        return "it is reported, or records a failure"
    return None
