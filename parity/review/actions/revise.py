"""Drafting and signing a revision."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.review.log.event_log import Finding
from parity.review.log.events import REVISIONS, write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import changes_since_failure, uncovered_changes
from parity.review.policy.permissions import are_other_weights, is_new_model
from parity.review.policy.state import state_of
from parity.store.ledger.receipts import StoredReceipt
from parity.store.records.codec import FORMAT, now
from parity.store.records.keys import Key
from parity.store.records.review import Change, Closing, Resolution, Revision, StoredEvent
from parity.store.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class RevisionRequest:
    """Why a revision is made, and by whom."""

    reason: str
    key: Path | None = None
    findings: list[str] = field(default_factory=list)
    supersede: bool = False
    base: str | None = None


def revise(workspace: Workspace, request: RevisionRequest) -> StoredEvent[Revision]:
    """Sign and write a revision of every protected edit that is not yet covered."""
    with workspace.locked():
        log = WorkingEventLog(workspace)
        findings = named_findings(log, request)
        changes = {change.key: change for change in uncovered_changes(log, request.base)}
        for finding in findings:
            if not _bearing_on(finding, list(changes.values())):
                changes |= {each.key: each for each in changes_since_failure(log, finding, supersede=request.supersede)}
        if not changes:
            raise BadInput(
                "nothing to revise: no protected edit lacks an approved revision. "
                "Make the edit first or, if it is in an older commit, pass --base REF."
            )
        stored = draft_revision(log, request, list(changes.values()))
        write_event(workspace, stored)
    return stored


def named_findings(log: WorkingEventLog, request: RevisionRequest) -> list[Finding]:
    """Return the findings that a request names. Raise BadInput if the request cannot lead to a revision."""
    if not request.reason.strip():
        raise BadInput("--reason is empty. Say why, for the reviewer.")
    if request.supersede and not request.findings:
        raise BadInput("--supersede needs --finding.")
    findings = [log.finding(name) for name in dict.fromkeys(request.findings)]
    for finding in findings:
        state = state_of(log, finding)
        if not state.is_open:
            raise BadInput(f"{finding.id} is closed, as {state.stage}, so it allows no further change. Leave it out.")
    return findings


def draft_revision(
    log: WorkingEventLog,
    request: RevisionRequest,
    changes: list[Change],
    staged: list[Key] | None = None,
    receipts: dict[Key, StoredReceipt] | None = None,
    diagnosis: str | None = None,
) -> StoredEvent[Revision]:
    """Return a signed revision of these changes, without writing it. `receipts` are the proposed anchors' runs."""
    runs = {str(key): stored.id for key, stored in (receipts or {}).items()}
    findings = named_findings(log, request)
    resolutions = {finding.id: _resolution(log, finding, changes, request.supersede) for finding in findings}
    revision = Revision(
        request.reason,
        changes,
        findings=[finding.id for finding in findings],
        resolves={name: how for name, how in resolutions.items() if how},
        staged=staged or [],
        receipt=next(iter(runs.values())) if len(runs) == 1 else None,
        receipts=runs if len(runs) > 1 else {},
        diagnosis=diagnosis,
        strict=any(resolutions.values()),
        format=FORMAT,
        created=now(),
        follows=_predecessors(log, changes),
    )
    return log.sign(REVISIONS, revision, request.key, about=revision)


def _predecessors(log: WorkingEventLog, changes: list[Change]) -> list[str]:
    """Return the IDs of the approved revisions of the same values, and of the closings of the same rows."""
    names = [each.id for each in log.approved_revisions(change.key for change in changes)]
    for row in sorted({change.key.row for change in changes}):
        for finding in log.findings_of(row):
            names += [closing.id for closing in log.of(finding.id, Closing)]
    return names


def _bearing_on(finding: Finding, changes: list[Change]) -> list[Change]:
    return [change for change in changes if change.key.bears_on(finding.row, finding.target)]


def _resolution(log: WorkingEventLog, finding: Finding, changes: list[Change], supersede: bool) -> Resolution | None:
    """Return how these changes end a finding, or None if it stays open until a run passes."""
    if not (own := _bearing_on(finding, changes)):
        raise BadInput(f"none of these changes bears on {finding.id}, a finding of {finding.row} {finding.target}.")
    if any(change.key.kind == "target" and change.new is None for change in own):
        return "retired"
    # After the cause artifact, a corrected pin is the remedy, and a pass then closes the finding as fixed.
    is_remedy = any(diagnosis.event.cause == "artifact" for diagnosis in log.diagnoses(finding))
    repinned = any(is_new_model(change) and are_other_weights(change.before, change.after or {}) for change in own)
    return "superseded" if supersede or (repinned and not is_remedy) else None
