"""Recording a receipt: in the findings, in the ledger, and in a folder for another machine."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.review.actions.findings import FindingOutcome, update_findings
from parity.run.result import RunResult
from parity.store.host.files import write_atomic
from parity.store.ledger import receipts
from parity.store.ledger.receipts import Origin, StoredReceipt
from parity.store.records.receipt import Receipt
from parity.store.workspace import outputs
from parity.store.workspace.root import Workspace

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
            write_atomic(path := policy.export / receipt.verdict / f"{stored.id}.json", stored.data)
            outputs.remember(workspace, [path])
    except OSError as error:
        outcome = outcome or update_findings(workspace, stored, record=False)
        unsaved = f"cannot write{f' {error.filename}' if error.filename else ''}: {error.strerror}"
    reason = _ONLY_REPORTED if receipt.reported and receipt.verdict == "not-run" else None
    return RunResult(receipt.row, receipt.target, stored, outcome, reason, unsaved=unsaved)
