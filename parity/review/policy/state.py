"""A finding's state. It is derived from the events every time, and never stored."""

from dataclasses import dataclass
from typing import Literal

from parity.review.log.event_log import EventLog, Finding
from parity.review.policy.closings import approval_of, valid_closings
from parity.review.policy.permissions import is_disproved, valid_approvals, why_not_allowed
from parity.review.signing.trust import same_person
from parity.schema.review import Diagnosis, Revision, Signed, StoredEvent
from parity.workspace.items import digest_at

Stage = Literal["open", "rejected", "diagnosed", "reviewed", "fixed", "superseded", "retired"]


@dataclass(frozen=True)
class FindingState:
    finding: Finding
    stage: Stage
    diagnosis: StoredEvent[Diagnosis] | None = None
    self_reviewed: bool = False

    @property
    def is_open(self) -> bool:
        return self.stage not in ("fixed", "superseded", "retired")


def state_of(log: EventLog, finding: Finding) -> FindingState:
    """Return the stage that a finding has reached."""
    for closing in valid_closings(log, finding):
        if approval := approval_of(log, finding, closing):
            return FindingState(finding, "fixed", approval.diagnosis, _self_reviewed(log, approval.diagnosis))
    if revision := resolving_revision(log, finding):
        return FindingState(finding, revision.event.resolves[finding.id], None, _self_reviewed(log, revision))
    if approvals := valid_approvals(log, finding):
        diagnosis = approvals[-1].diagnosis
        return FindingState(finding, "reviewed", diagnosis, _self_reviewed(log, diagnosis))
    diagnoses = [each for each in log.diagnoses(finding) if not is_disproved(log, finding, each)]
    if waiting := [each for each in diagnoses if not log.rejections(each)]:
        return FindingState(finding, "diagnosed", waiting[-1])
    return FindingState(finding, "rejected", diagnoses[-1]) if diagnoses else FindingState(finding, "open")


def open_findings(log: EventLog, row: str, target: str | None = None) -> list[FindingState]:
    states = (state_of(log, finding) for finding in log.findings_of(row) if target in (None, finding.target))
    return [state for state in states if state.is_open]


def resolving_revision(log: EventLog, finding: Finding) -> StoredEvent[Revision] | None:
    """Return the approved revision that supersedes or retires a finding, if there is one."""
    claiming = (revision for revision in log.revisions if finding.id in revision.event.resolves)
    return next((revision for revision in claiming if _resolves(log, revision, finding)), None)


def _resolves(log: EventLog, revision: StoredEvent[Revision], finding: Finding) -> bool:
    """Return whether a revision ends a finding now. Restoring the old target or pin opens the finding again."""
    changes = [each for each in revision.event.changes if each.key.bears_on(finding.row, finding.target)]
    if not log.approvals(revision) or any(why_not_allowed(log, revision.event, each) for each in changes):
        return False
    now = log.items(finding.row)
    if revision.event.resolves[finding.id] == "retired":
        return bool(changes) and finding.target_key not in now
    return any(digest_at(now, each.key) != each.old for each in changes)


def _self_reviewed(log: EventLog, subject: StoredEvent[Signed]) -> bool:
    return all(same_person(approval, subject) for approval in log.approvals(subject))
