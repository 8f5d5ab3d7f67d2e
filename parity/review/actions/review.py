"""A second signer's decision on a diagnosis or a revision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parity.errors import BadInput
from parity.review.actions import staging
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.permissions import is_disproved
from parity.review.policy.state import state_of
from parity.review.signing.trust import Trust, same_person, signers_before
from parity.schema.codec import FORMAT, now
from parity.schema.review import Diagnosis, Review, Revision, StoredEvent
from parity.workspace.root import Workspace

Decision = Literal["approve", "reject"]


@dataclass(frozen=True, slots=True)
class ReviewResult:
    review: StoredEvent[Review]
    subject: StoredEvent[Any]
    standing: bool
    """Whether the subject is now approved. Somebody else's rejection still blocks it."""
    self_reviewed: bool
    installed: list[str]


def subject_of(log: WorkingEventLog, name: str) -> StoredEvent[Any]:
    """Return a diagnosis or revision by the start of its ID, or the current diagnosis of the finding `name`."""
    if name in log.findings:
        if not (diagnoses := log.diagnoses(log.findings[name])):
            raise BadInput(f"{name} has no diagnosis to review. Its owner runs `parity diagnose {name}`.")
        if len(diagnoses) > 1:
            raise BadInput(f"{name} has several diagnoses. Name one: {', '.join(each.short for each in diagnoses)}.")
        return diagnoses[0]
    stored = log.event(name)
    if stored is None or not isinstance(stored.event, Diagnosis | Revision):
        raise BadInput(f"no diagnosis or revision has the ID '{name}'. `parity status` lists those that wait.")
    return stored


def decide(workspace: Workspace, name: str, decision: Decision, comment: str, key: Path | None) -> ReviewResult:
    """Sign and write an approval or a rejection. An approval also installs the goldens that a revision proposes."""
    with workspace.locked():
        log = WorkingEventLog(workspace)
        subject = subject_of(log, name)
        if isinstance(subject.event, Revision):
            # Whoever could sign before a change of signers may have signed that change.
            former = (signer for change in subject.event.changes for signer in signers_before(change))
            log = log.with_trust(log.trust.including(former))
        _check_reviewable(log, subject, decision)
        follows = [each.id for each in log.reviews(subject)]
        event = Review(subject.id, decision, comment, format=FORMAT, created=now(), follows=follows)
        review = log.sign(subject.folder, event, key, about=subject.event)
        if decision == "approve" and not Trust(frozenset(), log.self_review).may_review(review, subject):
            raise BadInput(
                f"{review.signer} cannot approve this: it is signed by the same person or key. Ask a second signer."
            )
        review = _same_earlier_review(log, subject, review) or review
        write_event(workspace, review)
        standing, installed = bool(WorkingEventLog(workspace).approvals(subject)), []
        if standing and isinstance(subject.event, Revision):
            installed = staging.install(workspace, subject.event)
            staging.drop_competing_proposals(workspace, subject.event, [each.event for each in log.revisions])
    return ReviewResult(review, subject, standing, same_person(review, subject), installed)


def _same_earlier_review(
    log: WorkingEventLog, subject: StoredEvent[Any], review: StoredEvent[Review]
) -> StoredEvent[Review] | None:
    """Return the signer's earlier review with the same decision. It is kept, since a receipt may name it."""
    own = (each for each in log.reviews(subject) if each.signer == review.signer)
    return next((each for each in own if each.event.decision == review.event.decision), None)


def _check_reviewable(log: WorkingEventLog, subject: StoredEvent[Any], decision: Decision) -> None:
    event = subject.event
    if problem := log.trust.why_untrusted(subject):
        raise BadInput(f"{subject.short} cannot be reviewed: {problem}.")
    if isinstance(event, Diagnosis):
        _check_diagnosis(log, subject)
    elif decision == "approve":
        _check_revision(log, subject)


def _check_diagnosis(log: WorkingEventLog, diagnosis: StoredEvent[Diagnosis]) -> None:
    finding, short = log.finding(diagnosis.event.finding), diagnosis.short
    if not (state := state_of(log, finding)).is_open:
        raise BadInput(f"{finding.id} is already closed, as {state.stage}.")
    if diagnosis not in log.diagnoses(finding):
        raise BadInput(f"a later diagnosis replaces {short}. Review that one: `parity review {finding.id}`.")
    if is_disproved(log, finding, diagnosis):
        raise BadInput(f"a new build failed after {short} was approved, so {finding.id} needs a new diagnosis.")


def _check_revision(log: WorkingEventLog, revision: StoredEvent[Revision]) -> None:
    others = log.approved_revisions(change.key for change in revision.event.changes)
    if any(revision.id in each.event.follows for each in others):
        moved_on = f"a later revision has moved on from {revision.short}"
        raise BadInput(f"{moved_on}, and an approval works once. Make a new one.")
    staging.check_installable(log.workspace, revision.event)
