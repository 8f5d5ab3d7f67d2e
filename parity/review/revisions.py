"""Drafting and signing a revision."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt
from parity.review.edits import since_failure, uncovered
from parity.review.endings import are_other_weights
from parity.review.log.event_log import Finding
from parity.review.log.events import REVISIONS, StoredEvent, write_event
from parity.review.permits import is_new_model
from parity.review.state import state_of
from parity.review.working_log import WorkingEventLog
from parity.schema.codec import FORMAT, now
from parity.schema.review import Change, Closing, Resolution, Revision
from parity.workspace.items import bears_on, split_key
from parity.workspace.root import Workspace


@dataclass(frozen=True, slots=True)
class RevisionRequest:
    """Why a revision is made, and by whom."""

    reason: str
    key: Path | None = None
    findings: list[str] = field(default_factory=list)
    supersede: bool = False
    base: str | None = None


def revise(workspace: Workspace, motion: RevisionRequest) -> StoredEvent[Revision]:
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        findings = named_findings(desk, motion)
        changes = {change.key: change for change in uncovered(desk, motion.base)}
        for finding in findings:
            if not _bearing_on(finding, list(changes.values())):
                changes |= {each.key: each for each in since_failure(desk, finding, supersede=motion.supersede)}
        if not changes:
            raise BadInput(
                "nothing to revise: no protected edit lacks an approved revision. "
                "Make the edit first or, if it is in an older commit, pass --base REF."
            )
        filed = draft(desk, motion, list(changes.values()))
        write_event(workspace, filed)
    return filed


def named_findings(desk: WorkingEventLog, motion: RevisionRequest) -> list[Finding]:
    if not motion.reason.strip():
        raise BadInput("--reason is empty. Say why, for the reviewer.")
    if motion.supersede and not motion.findings:
        raise BadInput("--supersede needs --finding.")
    findings = [desk.finding(name) for name in dict.fromkeys(motion.findings)]
    for finding in findings:
        if not (state := state_of(desk, finding)).is_open:
            raise BadInput(f"{finding.id} is closed, as {state.stage}, so it allows no further change. Leave it out.")
    return findings


def draft(
    desk: WorkingEventLog,
    motion: RevisionRequest,
    changes: list[Change],
    staged: list[str] | None = None,
    receipt: StoredReceipt | None = None,
) -> StoredEvent[Revision]:
    """A signed revision, not yet written."""
    findings = named_findings(desk, motion)
    resolutions = {finding.id: _resolution(desk, finding, changes, motion.supersede) for finding in findings}
    revision = Revision(
        motion.reason,
        changes,
        findings=[finding.id for finding in findings],
        resolves={name: how for name, how in resolutions.items() if how},
        staged=staged or [],
        receipt=receipt.id if receipt else None,
        strict=any(resolutions.values()),
        format=FORMAT,
        created=now(),
        follows=_predecessors(desk, changes),
    )
    return desk.sign(REVISIONS, revision, motion.key, about=revision)


def _predecessors(desk: WorkingEventLog, changes: list[Change]) -> list[str]:
    """The approved revisions of the same values, and the closings of the same rows."""
    names = [each.id for each in desk.approved_revisions(change.key for change in changes)]
    for row in sorted({split_key(change.key)[1] for change in changes}):
        for finding in desk.findings_of(row):
            names += [closing.id for closing in desk.of(finding.id, Closing)]
    return names


def _bearing_on(finding: Finding, changes: list[Change]) -> list[Change]:
    return [change for change in changes if bears_on(change.key, finding.row, finding.target)]


def _resolution(desk: WorkingEventLog, finding: Finding, changes: list[Change], supersede: bool) -> Resolution | None:
    if not (own := _bearing_on(finding, changes)):
        raise BadInput(f"none of these changes bears on {finding.id}, a finding of {finding.row} {finding.target}.")
    if any(change.key.startswith("target:") and change.new is None for change in own):
        return "retired"
    # After the cause artifact, a corrected pin is the remedy, and a pass then closes the finding as fixed.
    is_remedy = any(diagnosis.event.cause == "artifact" for diagnosis in desk.diagnoses(finding))
    repinned = any(is_new_model(change) and are_other_weights(change.before, change.after or {}) for change in own)
    return "superseded" if supersede or (repinned and not is_remedy) else None
