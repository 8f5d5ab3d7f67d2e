"""A finding's state. It is derived from the events every time, and never stored."""

from dataclasses import dataclass
from typing import Literal

from parity.review.changes import digest_at
from parity.review.closings import approval_of, sound_closings
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import StoredEvent
from parity.review.permits import is_void, refusal, standing_approvals
from parity.review.signing.trust import same_person
from parity.schema.review import Diagnosis, Revision, Signed
from parity.workspace.items import bears_on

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


def state_of(book: EventLog, finding: Finding) -> FindingState:
    for closing in sound_closings(book, finding):
        if approval := approval_of(book, finding, closing):
            return FindingState(finding, "fixed", approval.diagnosis, _self_reviewed(book, approval.diagnosis))
    if revision := resolving_revision(book, finding):
        return FindingState(finding, revision.event.resolves[finding.id], None, _self_reviewed(book, revision))
    if approvals := standing_approvals(book, finding):
        diagnosis = approvals[-1].diagnosis
        return FindingState(finding, "reviewed", diagnosis, _self_reviewed(book, diagnosis))
    diagnoses = [each for each in book.diagnoses(finding) if not is_void(book, finding, each)]
    if waiting := [each for each in diagnoses if not book.rejections(each)]:
        return FindingState(finding, "diagnosed", waiting[-1])
    return FindingState(finding, "rejected", diagnoses[-1]) if diagnoses else FindingState(finding, "open")


def open_findings(book: EventLog, row: str, target: str | None = None) -> list[FindingState]:
    states = (state_of(book, finding) for finding in book.findings_of(row) if target in (None, finding.target))
    return [state for state in states if state.is_open]


def resolving_revision(book: EventLog, finding: Finding) -> StoredEvent[Revision] | None:
    """The approved revision that supersedes or retires a finding."""
    claiming = (revision for revision in book.revisions if finding.id in revision.event.resolves)
    return next((revision for revision in claiming if _resolves(book, revision, finding)), None)


def _resolves(book: EventLog, revision: StoredEvent[Revision], finding: Finding) -> bool:
    """It holds only while the change does: a target or pin that comes back brings its finding back."""
    changes = [each for each in revision.event.changes if bears_on(each.key, finding.row, finding.target)]
    if not book.approvals(revision) or any(refusal(book, revision.event, each) for each in changes):
        return False
    now = book.items(finding.row)
    if revision.event.resolves[finding.id] == "retired":
        return bool(changes) and f"target:{finding.row}/{finding.target}" not in now
    return any(digest_at(now, each.key) != each.old for each in changes)


def _self_reviewed(book: EventLog, subject: StoredEvent[Signed]) -> bool:
    return all(same_person(approval, subject) for approval in book.approvals(subject))
