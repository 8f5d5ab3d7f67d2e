"""Writing a signed diagnosis, with evidence that really bears on the finding."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.ledger import receipts
from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.state import state_of
from parity.schema.codec import FORMAT, now
from parity.schema.review import Cause, Diagnosis, StoredEvent
from parity.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class DiagnosisInput:
    cause: Cause
    summary: str
    remedy: str = ""
    evidence: list[str] = field(default_factory=list)
    """Receipts by ID or path. The default is the finding's own."""
    context: list[str] = field(default_factory=list)


def diagnose(workspace: Workspace, name: str, request: DiagnosisInput, key: Path | None) -> StoredEvent[Diagnosis]:
    """Sign and write a diagnosis, which replaces the finding's earlier ones."""
    if not request.summary.strip():
        raise BadInput("--summary is empty. Say what went wrong, for the reviewer.")
    with workspace.locked():
        log = WorkingEventLog(workspace)
        finding = log.finding(name)
        if not (state := state_of(log, finding)).is_open:
            raise BadInput(f"{name} is already closed, as {state.stage}.")
        evidence = _evidence(log, finding, request)
        context = [receipts.find(workspace, each) for each in request.context]
        diagnosis = Diagnosis(
            name,
            request.cause,
            request.summary,
            [each.id for each in evidence],
            request.remedy,
            [each.id for each in context],
            format=FORMAT,
            created=now(),
            follows=[each.id for each in log.diagnoses(finding)],
        )
        stored = log.sign(name, diagnosis, key)
        write_event(workspace, stored, evidence + context)
    return stored


def _evidence(log: WorkingEventLog, finding: Finding, request: DiagnosisInput) -> list[StoredReceipt]:
    """Return the receipts that back a diagnosis: those that were given, or else the finding's own."""
    own = log.receipts_of(finding)
    given = [receipts.find(log.workspace, each) for each in request.evidence]
    if not (given or own):
        raise BadInput(f"the receipts of {finding.id} are missing. Restore them from git, or pass --evidence.")
    # The wrong files are themselves the evidence that the wrong files were loaded.
    any_artifacts = {stored.id for stored in own} if request.cause in ("artifact", "environment") else set()
    usable, refused = [], []
    for stored in given or own:
        if problem := _why_not_evidence(log, finding, stored, any_artifacts=stored.id in any_artifacts):
            refused.append(f"receipt {stored.id[:12]} is no evidence for {finding.id}: {problem}")
        else:
            usable.append(stored)
    # Of the finding's own receipts, those that no longer count are just left out.
    if refused and (given or not usable):
        raise BadInput(refused[0])
    return usable


def _why_not_evidence(
    log: WorkingEventLog, finding: Finding, stored: StoredReceipt, *, any_artifacts: bool
) -> str | None:
    """Return why a receipt is no evidence for a finding, or None if it is."""
    receipt, pin = stored.receipt, finding.pin_key
    if (receipt.row, receipt.target) != (finding.row, finding.target):
        return f"it comes from another target, {receipt.row} {receipt.target}. Pass it as --context."
    active = log.items(finding.row).get(pin)
    if active and receipt.inputs.get(pin) != active.digest:
        return (
            f"it was made at an old pin. Run `parity reproduce {finding.id}` for a new receipt, "
            f"or, if the new pin has other weights, let it supersede the finding: "
            f"`parity revise --finding {finding.id} --supersede --reason TEXT`."
        )
    if any_artifacts:
        return None
    if receipt.identity.weights == "wrong":
        return "it ran other artifacts than the pinned ones, which shows only the cause artifact or environment."
    failing = [found.receipt.identity for each in finding.failures if (found := log.receipt(finding.id, each.receipt))]
    if receipt.identity.weights != "verified" and all(each.artifacts != receipt.identity.artifacts for each in failing):
        return "it ran other artifacts than the run that failed. Pass it as --context."
    return None
