"""Writing a signed diagnosis, with evidence that really bears on the finding."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event, write_receipts
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.state import state_of
from parity.store.ledger import receipts
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import FORMAT, now
from parity.store.records.judgement import Blame
from parity.store.records.review import Diagnosis, StoredEvent
from parity.store.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class DiagnosisInput:
    cause: Blame
    summary: str
    remedy: str = ""
    evidence: list[str] = field(default_factory=list)
    """Receipts by ID or path. The default is the finding's own."""
    context: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class DraftDiagnosis:
    """A signed diagnosis that is not yet written, and the receipts that it cites, by the finding that keeps them."""

    stored: StoredEvent[Diagnosis]
    receipts: dict[str, list[StoredReceipt]]

    def write(self, workspace: Workspace) -> None:
        for folder, cited in self.receipts.items():
            write_receipts(workspace, folder, cited)
        write_event(workspace, self.stored)


def diagnose(
    workspace: Workspace, names: list[str], request: DiagnosisInput, key: Path | None
) -> StoredEvent[Diagnosis]:
    """Sign and write one diagnosis of these findings, which replaces their earlier ones."""
    with workspace.locked():
        draft = draft_diagnosis(WorkingEventLog(workspace), names, request, key)
        draft.write(workspace)
    return draft.stored


def draft_diagnosis(
    log: WorkingEventLog, names: list[str], request: DiagnosisInput, key: Path | None
) -> DraftDiagnosis:
    """Return a signed diagnosis of these findings, without writing it."""
    if not request.summary.strip():
        raise BadInput("--summary is empty. Say what went wrong, for the reviewer.")
    findings = [log.finding(name) for name in dict.fromkeys(names)]
    for finding in findings:
        state = state_of(log, finding)
        if not state.is_open:
            raise BadInput(f"{finding.id} is already closed, as {state.stage}.")
    given = [receipts.find(log.workspace, each) for each in request.evidence]
    cited = {
        finding.id: _evidence(log, finding, request.cause, _given_for(finding, findings, given)) for finding in findings
    }
    context = [receipts.find(log.workspace, each) for each in request.context]
    first, *others = cited
    diagnosis = Diagnosis(
        first,
        request.cause,
        request.summary,
        list(dict.fromkeys(each.id for evidence in cited.values() for each in evidence)),
        request.remedy,
        [each.id for each in context],
        others,
        format=FORMAT,
        created=now(),
        follows=list(dict.fromkeys(each.id for finding in findings for each in log.diagnoses(finding))),
    )
    return DraftDiagnosis(log.sign(first, diagnosis, key), cited | {first: cited[first] + context})


def _given_for(finding: Finding, findings: list[Finding], given: list[StoredReceipt]) -> list[StoredReceipt]:
    """Return the given receipts, less those that are runs of another finding's target."""
    others = {(each.row, each.target) for each in findings} - {(finding.row, finding.target)}
    return [each for each in given if (each.receipt.row, each.receipt.target) not in others]


def _evidence(log: WorkingEventLog, finding: Finding, cause: Blame, given: list[StoredReceipt]) -> list[StoredReceipt]:
    """Return the receipts that back a diagnosis: those that were given, or else the finding's own."""
    own = log.receipts_of(finding)
    if not (given or own):
        raise BadInput(f"the receipts of {finding.id} are missing. Restore them from git, or pass --evidence.")
    # The wrong files are themselves the evidence that the wrong files were loaded.
    own_ids = {name for stored in own for name in (stored.id, stored.receipt.abridges)}
    any_artifacts = own_ids if cause in ("artifact", "environment") else set()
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
