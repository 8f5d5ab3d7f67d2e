"""A second signer's decision on a diagnosis or a revision."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parity.errors import BadInput
from parity.review.actions import staging
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.permissions import is_disproved
from parity.review.policy.state import state_of
from parity.review.signing.trust import WORKING_ALONE, Trust, same_person, signers_before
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


def subjects_of(log: WorkingEventLog, names: list[str]) -> list[StoredEvent[Any]]:
    """Return what these names stand for, once each. A revision brings the diagnosis that was signed with it."""
    subjects: dict[str, StoredEvent[Any]] = {}
    for subject in (subject_of(log, name) for name in names):
        diagnosis: StoredEvent[Any] | None = None
        if isinstance(subject.event, Revision) and subject.event.diagnosis:
            diagnosis = log.events.get(subject.event.diagnosis)
        if diagnosis and isinstance(diagnosis.event, Diagnosis) and not _why_diagnosis_is_moot(log, diagnosis):
            subjects[diagnosis.id] = diagnosis
        subjects[subject.id] = subject
    return list(subjects.values())


def decide(
    workspace: Workspace, names: list[str], decision: Decision, comment: str, key: Path | None
) -> list[ReviewResult]:
    """Approve or reject all of some diagnoses and revisions, or none. An approval installs a revision's goldens."""
    with workspace.locked():
        log = WorkingEventLog(workspace)
        subjects = [subject_of(log, name) for name in names]
        if decision == "approve":
            _check_compatible(subjects)
        reviews = [_signed_review(log, subject, decision, comment, key) for subject in subjects]
        return [_record(workspace, subject, review) for subject, review in zip(subjects, reviews, strict=True)]


def _check_compatible(subjects: list[StoredEvent[Any]]) -> None:
    """Refuse two proposals for the same golden, since installing either one ends the other."""
    proposed: dict[str, StoredEvent[Any]] = {}
    for subject in subjects:
        for key in subject.event.staged if isinstance(subject.event, Revision) else ():
            if (other := proposed.setdefault(key, subject)) is not subject:
                raise BadInput(f"{other.short} and {subject.short} both propose {key}. Approve one of them.")


def _signed_review(
    log: WorkingEventLog, subject: StoredEvent[Any], decision: Decision, comment: str, key: Path | None
) -> StoredEvent[Review]:
    if isinstance(subject.event, Revision):
        # Whoever could sign before a change of signers may have signed that change.
        former = (signer for change in subject.event.changes for signer in signers_before(change))
        log = log.with_trust(log.trust.including(former))
    _check_reviewable(log, subject, decision)
    follows = [each.id for each in log.reviews(subject)]
    event = Review(subject.id, decision, comment, format=FORMAT, created=now(), follows=follows)
    review = log.sign(subject.folder, event, key, about=subject.event)
    today = Trust(frozenset(), log.self_review, sole_signer=log.trust.sole_signer)
    if decision == "approve" and not today.may_review(review, subject):
        advice = f"Ask a second signer. {WORKING_ALONE}" if today.sole_signer else "Ask a second signer."
        raise BadInput(
            f"{review.signer} cannot approve {subject.short}: it is signed by the same person or key. {advice}"
        )
    return _same_earlier_review(log, subject, review) or review


def _record(workspace: Workspace, subject: StoredEvent[Any], review: StoredEvent[Review]) -> ReviewResult:
    write_event(workspace, review)
    log = WorkingEventLog(workspace)
    standing, installed = bool(log.approvals(subject)), []
    if standing and isinstance(subject.event, Revision):
        installed = staging.install(workspace, subject.event)
        staging.unstage(workspace, subject.event, [each.event for each in log.revisions])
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
        if reason := _why_diagnosis_is_moot(log, subject):
            raise BadInput(reason)
    elif decision == "approve":
        _check_revision(log, subject)


def _why_diagnosis_is_moot(log: WorkingEventLog, diagnosis: StoredEvent[Diagnosis]) -> str | None:
    """Return why a decision on a diagnosis would bear on none of its findings, or None if it would on any."""
    reasons = [_why_moot_for(log, log.finding(name), diagnosis) for name in diagnosis.event.findings]
    return None if None in reasons else reasons[0]


def _why_moot_for(log: WorkingEventLog, finding: Finding, diagnosis: StoredEvent[Diagnosis]) -> str | None:
    if not (state := state_of(log, finding)).is_open:
        return f"{finding.id} is already closed, as {state.stage}."
    if diagnosis not in log.diagnoses(finding):
        return f"a later diagnosis replaces {diagnosis.short}. Review that one: `parity review {finding.id}`."
    if is_disproved(log, finding, diagnosis):
        return f"a new build failed after {diagnosis.short} was approved, so {finding.id} needs a new diagnosis."
    return None


def _check_revision(log: WorkingEventLog, revision: StoredEvent[Revision]) -> None:
    others = log.approved_revisions(change.key for change in revision.event.changes)
    if any(revision.id in each.event.follows for each in others):
        moved_on = f"a later revision has moved on from {revision.short}"
        raise BadInput(f"{moved_on}, and an approval works once. Make a new one.")
    staging.check_installable(log.workspace, revision.event)
