"""Writing a signed diagnosis, with evidence that really bears on the finding."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.ledger import receipts
from parity.ledger.receipts import StoredReceipt
from parity.review.log.event_log import Finding
from parity.review.log.events import StoredEvent, write_event
from parity.review.state import state_of
from parity.review.working_log import WorkingEventLog
from parity.schema.codec import FORMAT, now
from parity.schema.review import Cause, Diagnosis
from parity.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class DiagnosisInput:
    cause: Cause
    summary: str
    remedy: str = ""
    evidence: list[str] = field(default_factory=list)
    """Receipts by ID or path. The default is the finding's own."""
    context: list[str] = field(default_factory=list)


def diagnose(workspace: Workspace, name: str, account: DiagnosisInput, key: Path | None) -> StoredEvent[Diagnosis]:
    if not account.summary.strip():
        raise BadInput("--summary is empty. Say what went wrong, for the reviewer.")
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        finding = desk.finding(name)
        if not (state := state_of(desk, finding)).is_open:
            raise BadInput(f"{name} is already closed, as {state.stage}.")
        evidence = _evidence(desk, finding, account)
        context = [receipts.find(workspace, each) for each in account.context]
        diagnosis = Diagnosis(
            name,
            account.cause,
            account.summary,
            [each.id for each in evidence],
            account.remedy,
            [each.id for each in context],
            format=FORMAT,
            created=now(),
            follows=[each.id for each in desk.diagnoses(finding)],
        )
        filed = desk.sign(name, diagnosis, key)
        write_event(workspace, filed, evidence + context)
    return filed


def _evidence(desk: WorkingEventLog, finding: Finding, account: DiagnosisInput) -> list[StoredReceipt]:
    own = desk.receipts_of(finding)
    given = [receipts.find(desk.workspace, each) for each in account.evidence]
    if not (given or own):
        raise BadInput(f"the receipts of {finding.id} are missing. Restore them from git, or pass --evidence.")
    # The wrong files are themselves the evidence that the wrong files were loaded.
    excused = {sealed.id for sealed in own} if account.cause in ("artifact", "environment") else set()
    usable, refused = [], []
    for sealed in given or own:
        if flaw := _flaw(desk, finding, sealed, any_artifacts=sealed.id in excused):
            refused.append(f"receipt {sealed.id[:12]} is no evidence for {finding.id}: {flaw}")
        else:
            usable.append(sealed)
    # Of the finding's own receipts, those that no longer count are just left out.
    if refused and (given or not usable):
        raise BadInput(refused[0])
    return usable


def _flaw(desk: WorkingEventLog, finding: Finding, sealed: StoredReceipt, *, any_artifacts: bool) -> str | None:
    receipt, pin = sealed.receipt, f"pin:{finding.row}"
    if (receipt.row, receipt.target) != (finding.row, finding.target):
        return f"it comes from another target, {receipt.row} {receipt.target}. Pass it as --context."
    active = desk.items(finding.row).get(pin)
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
    failing = [held.receipt.identity for each in finding.failures if (held := desk.receipt(finding.id, each.receipt))]
    if receipt.identity.weights != "verified" and all(each.artifacts != receipt.identity.artifacts for each in failing):
        return "it ran other artifacts than the run that failed. Pass it as --context."
    return None
