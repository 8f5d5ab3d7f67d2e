"""Recording a receipt in the findings and the ledger. One from another machine is judged again first."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from parity.errors import BadInput, CannotRun
from parity.review.actions.findings import FindingOutcome, update_findings
from parity.run.result import RunResult
from parity.run.status.staleness import Staleness
from parity.store.host.console import note
from parity.store.host.files import write_atomic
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
from parity.store.workspace.row_kind import kind_of, lacks_shapes
from parity.store.workspace.rows import read_job

_ONLY_REPORTED = "the dump matches, but it is somebody else's report. Only a run of the engine can pass."


@dataclass(frozen=True, slots=True)
class RunPolicy:
    """What a command does with its jobs' receipts."""

    findings: bool = True
    """Whether a run may open, join or close a finding."""
    set_aside: bool = False
    """Whether the receipts bear on no status and no finding, as for the commits that a bisection passes through."""
    resume: bool = False
    require: list[str] = field(default_factory=list)
    """The backends on which every target must really run."""
    export: Path | None = None


def record(
    workspace: Workspace, receipt: Receipt | StoredReceipt, policy: RunPolicy, origin: Origin = "here"
) -> RunResult:
    """Store a receipt and update its target's findings. If that cannot be written, the verdict is still returned."""
    stored = receipt if isinstance(receipt, StoredReceipt) else receipts.to_stored(receipt)
    receipt, unsaved = stored.receipt, None
    aside = policy.set_aside or receipt.scope == "trial"
    outcome = FindingOutcome() if aside else None
    try:
        # The finding comes first: an interruption must not leave a failure that the next green run erases.
        outcome = outcome or update_findings(workspace, stored, record=policy.findings)
        receipts.store(workspace, stored, aside=aside, origin=origin)
        if policy.export:
            path = policy.export / receipt.verdict / f"{stored.id}.json"
            write_atomic(path, stored.data)
            outputs.remember(workspace, [path])
    except OSError as error:
        outcome = outcome or update_findings(workspace, stored, record=False)
        unsaved = f"cannot write{f' {error.filename}' if error.filename else ''}: {error.strerror}"
    reason = _ONLY_REPORTED if receipt.reported and receipt.verdict == "not-run" else None
    return RunResult(receipt.row, receipt.target, stored, outcome, reason, unsaved=unsaved)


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
        is_doubtful_pass = (origin == "unjudged" or lacks_shapes(stored.receipt)) and stored.receipt.verdict == "pass"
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
    if target.reported or receipt.failed_tries or receipt.identity.weights == "wrong":
        return "it is reported, or records a failure"
    return None
