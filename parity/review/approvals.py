"""A second signer's decision on a diagnosis or a revision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parity.errors import BadInput
from parity.review import staging
from parity.review.log.events import StoredEvent, write_event
from parity.review.permits import is_void
from parity.review.signing.trust import Trust, same_person, signers_before
from parity.review.state import state_of
from parity.review.working_log import WorkingEventLog
from parity.schema.codec import FORMAT, now
from parity.schema.review import Diagnosis, Review, Revision
from parity.workspace.root import Workspace

Decision = Literal["approve", "reject"]


@dataclass(frozen=True, slots=True)
class Decided:
    review: StoredEvent[Review]
    subject: StoredEvent[Any]
    standing: bool
    """Whether the subject is now approved. Somebody else's rejection still blocks it."""
    self_reviewed: bool
    installed: list[str]


def subject_of(desk: WorkingEventLog, name: str) -> StoredEvent[Any]:
    """A diagnosis or revision by the start of its ID, or a finding's current diagnosis."""
    if name in desk.findings:
        if not (diagnoses := desk.diagnoses(desk.findings[name])):
            raise BadInput(f"{name} has no diagnosis to review. Its owner runs `parity diagnose {name}`.")
        if len(diagnoses) > 1:
            raise BadInput(f"{name} has several diagnoses. Name one: {', '.join(each.short for each in diagnoses)}.")
        return diagnoses[0]
    filed = desk.event(name)
    if filed is None or not isinstance(filed.event, Diagnosis | Revision):
        raise BadInput(f"no diagnosis or revision has the ID '{name}'. `parity status` lists those that wait.")
    return filed


def decide(workspace: Workspace, name: str, decision: Decision, comment: str, key: Path | None) -> Decided:
    with workspace.locked():
        desk = WorkingEventLog(workspace)
        subject = subject_of(desk, name)
        _check_reviewable(desk, subject, decision)
        follows = [each.id for each in desk.reviews(subject)]
        event = Review(subject.id, decision, comment, format=FORMAT, created=now(), follows=follows)
        review = desk.sign(subject.folder, event, key, about=subject.event)
        if decision == "approve" and not Trust([], desk.self_review).may_review(review, subject):
            raise BadInput(
                f"{review.signer} cannot approve this: it is signed by the same person or key. Ask a second signer."
            )
        review = _standing_twin(desk, subject, review) or review
        write_event(workspace, review)
        standing, installed = bool(WorkingEventLog(workspace).approvals(subject)), []
        if standing and isinstance(subject.event, Revision):
            installed = staging.install(workspace, subject.event)
            staging.drop_rivals(workspace, subject.event, [each.event for each in desk.revisions])
    return Decided(review, subject, standing, same_person(review, subject), installed)


def _standing_twin(
    desk: WorkingEventLog, subject: StoredEvent[Any], review: StoredEvent[Review]
) -> StoredEvent[Review] | None:
    """The same signer's same decision. One that already stands is kept, since a run may have named it."""
    own = (each for each in desk.reviews(subject) if each.signer == review.signer)
    return next((each for each in own if each.event.decision == review.event.decision), None)


def _check_reviewable(desk: WorkingEventLog, subject: StoredEvent[Any], decision: Decision) -> None:
    event = subject.event
    if isinstance(event, Revision):
        # Those who could sign before a change of signers may have signed that change.
        desk.trust.signers += [each for change in event.changes for each in signers_before(change)]
    if flaw := desk.trust.flaw(subject):
        raise BadInput(f"{subject.short} cannot be reviewed: {flaw}.")
    if isinstance(event, Diagnosis):
        _check_diagnosis(desk, subject)
    elif decision == "approve":
        _check_revision(desk, subject)


def _check_diagnosis(desk: WorkingEventLog, diagnosis: StoredEvent[Diagnosis]) -> None:
    finding, short = desk.finding(diagnosis.event.finding), diagnosis.short
    if not (state := state_of(desk, finding)).is_open:
        raise BadInput(f"{finding.id} is already closed, as {state.stage}.")
    if diagnosis not in desk.diagnoses(finding):
        raise BadInput(f"a later diagnosis replaces {short}. Review that one: `parity review {finding.id}`.")
    if is_void(desk, finding, diagnosis):
        raise BadInput(f"a new build failed after {short} was approved, so {finding.id} needs a new diagnosis.")


def _check_revision(desk: WorkingEventLog, revision: StoredEvent[Revision]) -> None:
    others = desk.approved_revisions(change.key for change in revision.event.changes)
    if any(revision.id in each.event.follows for each in others):
        moved_on = f"a later revision has moved on from {revision.short}"
        raise BadInput(f"{moved_on}, and an approval works once. Make a new one.")
    staging.check_installable(desk.workspace, revision.event)
