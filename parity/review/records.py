"""The guard's rules for the record itself: it only grows, and what is added to it is sound."""

from dataclasses import dataclass
from shlex import quote
from typing import Any, NamedTuple

from parity.host.git import Repository
from parity.review.closings import closing_flaw, was_overtaken
from parity.review.endings import what_remains
from parity.review.log.event_log import EventLog
from parity.review.log.events import RECORD, StoredEvent, is_intact
from parity.review.permits import reviewed_causes
from parity.review.signing.trust import Trust
from parity.schema.review import Closing, Diagnosis, Failure, Review, Revision, Signed
from parity.workspace.root import Workspace
from parity.workspace.signers import read_signers
from parity.workspace.tree import CommitTree


@dataclass(frozen=True, slots=True)
class Violation:
    path: str
    """Relative to the workspace."""
    rule: str
    message: str


class _Flaw(NamedTuple):
    rule: str
    message: str


def damaged_records(
    workspace: Workspace, repository: Repository, base: CommitTree, tip: str, differing: set[str]
) -> list[Violation]:
    """Records of the merge base, or of any commit since, that are gone or no longer match their names."""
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
            violations.append(Violation(path, "record-changed", message))
        elif exists:
            message = "this record does not have the hash that names it. Undo the edit."
            violations.append(Violation(path, "record-changed", message))
    return violations


def _restore_command(repository: Repository, path: str, commit: str, prefix: str) -> str:
    if prefix == repository.prefix:
        return f"git checkout {commit[:12]} -- {quote(path)}"
    return f"git show {commit[:12]}:{quote(prefix + path)} > {quote(path)}"


def unsound_events(book: EventLog, workspace: Workspace, base: str, *, has_signers: bool) -> list[Violation]:
    """Only new events are held to today's signers."""
    newcomers = None if has_signers else Trust([signer for signer in read_signers(workspace) if signer.active])
    # Deleting a committed record is blocked too, so the commits that hold it have to go.
    drop = f"Delete this file and, if it is committed, squash it out of the branch: `git reset --soft {base[:12]}`."
    violations = []
    for filed in book.events.values():
        if filed.id in book.trust.landed:
            continue
        if flaw := _closing_flaw(book, filed) or _ending_flaw(book, filed) or _signing_flaw(book, filed, newcomers):
            violations.append(Violation(filed.path, flaw.rule, f"{flaw.message} {drop}"))
        elif flaw := _recovery(filed) or _missing_part(book, filed):
            violations.append(Violation(filed.path, flaw.rule, flaw.message))
    return violations


def _closing_flaw(book: EventLog, filed: StoredEvent[Any]) -> _Flaw | None:
    if not isinstance(filed.event, Closing):
        return None
    reason = closing_flaw(book, filed, is_new=True)
    if reason is None or was_overtaken(book, filed):
        return None
    only_way = "Only a passing `parity run` after an approved diagnosis closes a finding."
    return _Flaw("unreviewed-closing", f"this closes {filed.folder}, but {reason}. {only_way}")


def _ending_flaw(book: EventLog, filed: StoredEvent[Any]) -> _Flaw | None:
    """A revision that is not strict would end a finding with no diagnosis, and keep that effect once it has landed."""
    if not isinstance(revision := filed.event, Revision) or revision.strict:
        return None
    for finding in (book.findings[name] for name in revision.resolves if name in book.findings):
        if not reviewed_causes(book, finding) and (remains := what_remains(book, revision, finding)):
            return _Flaw("open-finding", f"this ends {finding.id} with no approved diagnosis, although {remains}.")
    return None


def _signing_flaw(book: EventLog, filed: StoredEvent[Any], newcomers: Trust | None) -> _Flaw | None:
    event = filed.event
    if not isinstance(event, Signed) or _recovery(filed):
        return None
    if isinstance(event, Review) and newcomers:
        message = "the first signers approve nothing in the change that adds them. Land them first."
        return _Flaw("first-signers", message)
    if reason := (newcomers or book.trust).flaw(filed):
        return _Flaw("bad-signature", f"{reason}. Sign again with a key that the base lists.")
    subject = _approved_by(book, filed)
    if subject and not book.trust.may_review(filed, subject):
        return _Flaw("self-approval", f"{filed.signer} approves their own work, which a second signer must do.")
    return None


def _approved_by(book: EventLog, filed: StoredEvent[Any]) -> StoredEvent[Any] | None:
    """The diagnosis or revision that an event approves, if it is here."""
    if not _is_approval(filed):
        return None
    subject = book.events.get(filed.event.subject)
    return subject if subject and isinstance(subject.event, Signed) else None


def _is_approval(filed: StoredEvent[Any]) -> bool:
    return isinstance(filed.event, Review) and filed.event.decision == "approve"


def _recovery(filed: StoredEvent[Any]) -> _Flaw | None:
    if not (isinstance(filed.event, Revision) and filed.event.recovery):
        return None
    message = "a recovery replaces the signers without their review, so only an administrator can merge it"
    return _Flaw("recovery", f"{message}, past this check.")


def _missing_part(book: EventLog, filed: StoredEvent[Any]) -> _Flaw | None:
    event = filed.event
    if _is_approval(filed) and not _approved_by(book, filed):
        return _Flaw("missing-record", f"it approves {event.subject[:12]}, which is not here. Commit that file too.")
    receipts = []
    if isinstance(event, Failure):
        receipts = [event.receipt]
    elif isinstance(event, Diagnosis):
        receipts = event.evidence
    for name in receipts:
        if book.receipt(filed.folder, name) is None:
            message = f"its receipt {name[:12]} is missing. Commit the whole of findings/{filed.folder}/."
            return _Flaw("missing-record", message)
    return None
