"""A second signer's decision on a diagnosis or a revision, and the staged goldens that an approval installs."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from parity.errors import BadInput
from parity.review.diff.changes import find_staged, staged_path
from parity.review.log.event_log import Finding
from parity.review.log.events import write_event
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.permissions import is_disproved
from parity.review.policy.state import state_of
from parity.review.trust import WORKING_ALONE, Trust, same_person, signers_before
from parity.store.records.codec import FORMAT, digest, now, parse_json
from parity.store.records.golden import Golden
from parity.store.records.keys import Key
from parity.store.records.review import Change, Diagnosis, Review, Revision, StoredEvent
from parity.store.workspace.goldens import (
    anchor_path,
    oracle_path,
    read_floats,
    read_golden,
    remove_golden,
    write_golden,
)
from parity.store.workspace.items import digest_at
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace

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
        installed = install(workspace, subject.event)
        unstage(workspace, subject.event, [each.event for each in log.revisions])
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
    state = state_of(log, finding)
    if not state.is_open:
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
    check_installable(log.workspace, revision.event)


def stage(workspace: Workspace, key: Key, golden: Golden, floats: bytes | None) -> None:
    write_golden(workspace, staged_path(key, digest(golden)), golden, floats)


def _not_yet_installed(workspace: Workspace, revision: Revision) -> list[Change]:
    """Return the staged changes that are not yet installed."""
    return [change for change in _staged(revision) if _installed(workspace, change.key) != change.new]


def _staged(revision: Revision) -> list[Change]:
    return [change for change in revision.changes if change.key in revision.staged]


def _installed(workspace: Workspace, key: Key) -> str | None:
    return digest_at(row_items(workspace, key.row), key)


def read_staged(workspace: Workspace, change: Change) -> tuple[Golden, bytes | None] | None:
    """Return a proposed golden and its floats, or None if the change removes a golden."""
    if change.new is None:
        return None
    path = find_staged(workspace, change.key, change.new)
    if not workspace.has(path):
        raise BadInput(f"the proposed golden {path} is not here. Its author must commit it, or propose it again.")
    if digest(parse_json(workspace.read(path), path)) != change.new:
        raise BadInput(f"{path} was edited after it was proposed. Restore it, or propose it again.")
    golden = read_golden(workspace, path)
    return golden, read_floats(workspace, path, golden)


def check_installable(workspace: Workspace, revision: Revision) -> None:
    for change in _not_yet_installed(workspace, revision):
        read_staged(workspace, change)
        if _installed(workspace, change.key) not in (change.old, None):
            raise BadInput(f"{change.path} has changed since this was proposed. Propose it again.")


def install(workspace: Workspace, revision: Revision) -> list[str]:
    """Install a revision's goldens, and return their paths. Repeating this finishes an interrupted approval."""
    installed = []
    for change in _not_yet_installed(workspace, revision):
        # The path follows from the key, which the guard checks, and not from `change.path`.
        key = change.key
        path = oracle_path(key.row) if key.kind == "oracle" else anchor_path(key.row, key.target, key.platform)
        if staged := read_staged(workspace, change):
            write_golden(workspace, path, *staged)
        else:
            remove_golden(workspace, path)
        installed.append(path)
    return installed


def unstage(workspace: Workspace, installed: Revision, others: list[Revision]) -> None:
    """Remove a revision's staged goldens, and the other proposals for them, which can no longer be approved."""
    replaced = {(change.key, change.old) for change in _staged(installed)}
    done, needed = set(), set()
    for change in (change for revision in (installed, *others) for change in _staged(revision)):
        if change.new and workspace.has(path := find_staged(workspace, change.key, change.new)):
            if (change.key, change.old) in replaced:
                done.add(path)
            elif _installed(workspace, change.key) == change.old:
                needed.add(path)
    for path in done - needed:
        with suppress(OSError):
            remove_golden(workspace, path)
