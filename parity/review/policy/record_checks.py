"""The guard's checks of the files under findings/: old ones never change, and new ones are valid."""

from shlex import quote
from typing import Any, NamedTuple

from parity.host.git import Repository
from parity.review.log.event_log import EventLog
from parity.review.log.events import RECORD, is_intact
from parity.review.policy.closings import was_invalidated_later, why_closing_is_invalid
from parity.review.policy.endings import why_diagnosis_is_needed
from parity.review.policy.permissions import reviewed_causes
from parity.review.policy.rules import Rule, Violation
from parity.review.signing.trust import Trust, active_signers
from parity.schema.review import Closing, Diagnosis, Failure, Review, Revision, Signed, StoredEvent
from parity.workspace.root import Workspace
from parity.workspace.signers import read_signers
from parity.workspace.tree import CommitTree


class _BrokenRule(NamedTuple):
    rule: Rule
    message: str


def damaged_records(
    workspace: Workspace, repository: Repository, base: CommitTree, tip: str, differing: set[str]
) -> list[Violation]:
    """Report the records of the merge base, or of any later commit, that are gone or no longer match their names."""
    committed = {path: (base.commit, base.prefix) for path in differing if base.has(path)}
    for prefix in {base.prefix, repository.prefix}:
        added = repository.ever_committed(f"{tip}..HEAD", [prefix + "findings"])
        committed |= {path.removeprefix(prefix): (commit, prefix) for path, commit in added.items()}
    violations = []
    for path in sorted(filter(RECORD.fullmatch, {*committed, *differing})):
        exists = workspace.has(path)
        if exists and is_intact(workspace, path):
            continue
        if path in committed:
            restore = _restore_command(repository, path, *committed[path])
            fate = "edited" if exists else "deleted"
            message = f"a committed record was {fate}. Records stay, even through a revert. Restore it: `{restore}`."
            violations.append(Violation(path, Rule.RECORD_CHANGED, message))
        elif exists:
            message = "this record does not have the hash that names it. Undo the edit."
            violations.append(Violation(path, Rule.RECORD_CHANGED, message))
    return violations


def _restore_command(repository: Repository, path: str, commit: str, prefix: str) -> str:
    if prefix == repository.prefix:
        return f"git checkout {commit[:12]} -- {quote(path)}"
    return f"git show {commit[:12]}:{quote(prefix + path)} > {quote(path)}"


def invalid_events(log: EventLog, workspace: Workspace, base: str, *, has_signers: bool) -> list[Violation]:
    """Report the new events that break a rule. Events that have landed are not checked against today's signers."""
    first_signers = None if has_signers else Trust(active_signers(read_signers(workspace)))
    # Deleting a committed record is blocked too, so the commits that hold it have to go.
    drop = f"Delete this file and, if it is committed, squash it out of the branch: `git reset --soft {base[:12]}`."
    violations = []
    for stored in log.events.values():
        if stored.id in log.trust.landed:
            continue
        if (
            problem := _check_closing(log, stored)
            or _check_ending(log, stored)
            or _check_signature(log, stored, first_signers)
        ):
            violations.append(Violation(stored.path, problem.rule, f"{problem.message} {drop}"))
        elif problem := _check_recovery(stored) or _check_completeness(log, stored):
            violations.append(Violation(stored.path, problem.rule, problem.message))
    return violations


def _check_closing(log: EventLog, stored: StoredEvent[Any]) -> _BrokenRule | None:
    if not isinstance(stored.event, Closing):
        return None
    reason = why_closing_is_invalid(log, stored, is_new=True)
    if reason is None or was_invalidated_later(log, stored):
        return None
    only_way = "Only a passing `parity run` after an approved diagnosis closes a finding."
    return _BrokenRule(Rule.UNREVIEWED_CLOSING, f"this closes {stored.folder}, but {reason}. {only_way}")


def _check_ending(log: EventLog, stored: StoredEvent[Any]) -> _BrokenRule | None:
    """Refuse a new revision without `strict` that ends an undiagnosed finding, since it would count once landed."""
    if not isinstance(revision := stored.event, Revision) or revision.strict:
        return None
    for finding in (log.findings[name] for name in revision.resolves if name in log.findings):
        if not reviewed_causes(log, finding) and (remains := why_diagnosis_is_needed(log, revision, finding)):
            return _BrokenRule(
                Rule.OPEN_FINDING, f"this ends {finding.id} with no approved diagnosis, although {remains}."
            )
    return None


def _check_signature(log: EventLog, stored: StoredEvent[Any], first_signers: Trust | None) -> _BrokenRule | None:
    event = stored.event
    if not isinstance(event, Signed) or _check_recovery(stored):
        return None
    if isinstance(event, Review) and first_signers:
        message = "the first signers approve nothing in the change that adds them. Land them first."
        return _BrokenRule(Rule.FIRST_SIGNERS, message)
    if reason := (first_signers or log.trust).why_untrusted(stored):
        return _BrokenRule(Rule.BAD_SIGNATURE, f"{reason}. Sign again with a key that the base lists.")
    subject = _approved_by(log, stored)
    if subject and not log.trust.may_review(stored, subject):
        return _BrokenRule(
            Rule.SELF_APPROVAL, f"{stored.signer} approves their own work, which a second signer must do."
        )
    return None


def _approved_by(log: EventLog, stored: StoredEvent[Any]) -> StoredEvent[Any] | None:
    """Return the diagnosis or revision that an event approves, if the log has it."""
    if not _is_approval(stored):
        return None
    subject = log.events.get(stored.event.subject)
    return subject if subject and isinstance(subject.event, Signed) else None


def _is_approval(stored: StoredEvent[Any]) -> bool:
    return isinstance(stored.event, Review) and stored.event.decision == "approve"


def _check_recovery(stored: StoredEvent[Any]) -> _BrokenRule | None:
    if not (isinstance(stored.event, Revision) and stored.event.recovery):
        return None
    message = "a recovery replaces the signers without their review, so only an administrator can merge it"
    return _BrokenRule(Rule.RECOVERY, f"{message}, past this check.")


def _check_completeness(log: EventLog, stored: StoredEvent[Any]) -> _BrokenRule | None:
    event = stored.event
    if _is_approval(stored) and not _approved_by(log, stored):
        return _BrokenRule(
            Rule.MISSING_RECORD, f"it approves {event.subject[:12]}, which is not here. Commit that file too."
        )
    if isinstance(event, Failure) and log.receipt(stored.folder, event.receipt) is None:
        return _missing_receipt(event.receipt, [stored.folder])
    if isinstance(event, Diagnosis):
        # Otherwise an approval could land now, and excuse a finding that arrives later.
        if absent := [name for name in event.findings if name not in log.findings]:
            message = f"it diagnoses {absent[0]}, which is not here. Commit the whole of findings/{absent[0]}/."
            return _BrokenRule(Rule.MISSING_RECORD, message)
        if missing := [name for name in event.evidence if log.evidence(event, name) is None]:
            return _missing_receipt(missing[0], event.findings)
    return None


def _missing_receipt(name: str, findings: list[str]) -> _BrokenRule:
    folder = f"findings/{findings[0]}/" if len(findings) == 1 else "findings/"
    return _BrokenRule(Rule.MISSING_RECORD, f"its receipt {name[:12]} is missing. Commit the whole of {folder}.")
