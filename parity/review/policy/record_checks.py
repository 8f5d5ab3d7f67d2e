"""The guard's checks of findings/.

Old records never change, and new ones are valid. A change may not bring the finding that excuses it, or a closing
without its fix.
"""

from collections.abc import Iterator
from shlex import quote
from typing import Any, NamedTuple

from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import RECORD, is_intact
from parity.review.log.source_history import SourceHistory
from parity.review.policy.fixes import missing_from
from parity.review.policy.permissions import reviewed_causes, valid_approvals, why_diagnosis_is_needed
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.state import state_of, was_invalidated_later, why_closing_is_invalid
from parity.review.trust import Trust, active_signers
from parity.store.host.git import Repository
from parity.store.records.review import Closing, Diagnosis, Failure, Review, Revision, Signed, StoredEvent
from parity.store.workspace.protected import row_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.signers import read_signers
from parity.store.workspace.tree import CommitTree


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
    revision = stored.event
    if not isinstance(revision, Revision) or revision.strict:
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


def unreviewed_findings(log: EventLog, landed: EventLog, history: SourceHistory, base: str) -> Iterator[Violation]:
    """Report undiagnosed findings that arrive with a change, since `--allow-known` would accept their failures."""
    if not (undiagnosed := [each for each in log.findings.values() if _is_undiagnosed(log, landed, each)]):
        return
    records = history.repository.prefix + "findings/"
    tracked = [path for path in history.edited_since(base) if not path.startswith(records)]
    untracked = history.untracked()
    changed = [*tracked, *(path for path in untracked if not path.startswith(records))]
    for finding in undiagnosed:
        diagnose = f"`parity diagnose {finding.id} --cause CAUSE --summary TEXT` and have a second signer approve"
        if (known := landed.findings.get(finding.id)) and state_of(landed, known).is_open:
            if path := _file_that_caused(known, changed, history.in_commit(base)):
                message = (
                    f"{finding.id} was recorded with an edit of {path} that the base never had, so it would excuse "
                    f"this change to that file. Run {diagnose}."
                )
                yield Violation(f"findings/{finding.id}", Rule.NEW_FINDING, message)
            continue
        # Once the finding is committed, a file that was left untracked is no part of the change.
        is_committed = not any(path.startswith(f"{records}{finding.id}/") for path in untracked)
        if others := tracked if is_committed else changed:
            message = (
                f"this {'reopens a' if known else 'adds a'} finding of {finding.row} {finding.target} and also "
                f"changes {others[0]}, so the change would excuse its own failure. Mend the failure and drop the "
                f"finding (`parity discard {finding.id}`, after `git reset --soft {base[:12]}` if it is committed), "
                f"or run {diagnose}. If the base fails too, land the finding in a change of its own."
            )
            yield Violation(f"findings/{finding.id}", Rule.NEW_FINDING, message)


def _is_undiagnosed(log: EventLog, landed: EventLog, finding: Finding) -> bool:
    """Return whether a finding of one of the base's targets is open with no approved diagnosis."""
    if valid_approvals(log, finding) or not state_of(log, finding).is_open:
        return False
    key = finding.target_key
    return key in landed.items(finding.row) or any(key in row_items(tree, finding.row) for tree in landed.trunks())


def _file_that_caused(finding: Finding, changed: list[str], base: dict[str, str]) -> str | None:
    """Return a changed file that each of a finding's runs had edited, while the base still lacks those edits."""
    for path in changed:
        if all(path in each.unlanded and each.unlanded[path] == base.get(path) for each in finding.failures):
            return path
    return None


def uncommitted_fixes(log: EventLog, history: SourceHistory, base: str) -> Iterator[Violation]:
    """Report new closings whose fix is not on disk or, once the closing is staged, not in git's index."""
    for finding in log.findings.values():
        if not (new := [each for each in log.of(finding.id, Closing) if each.id not in log.trust.landed]):
            continue
        index, missing = history.in_index(), []
        for closing in new:
            fix = closing.event.fix
            staged = missing_from(index, fix) if history.repository.prefix + closing.path in index else []
            missing.append(staged or missing_from(history.on_disk([each.path for each in fix]), fix))
        if all(missing):
            message = (
                f"this closes {finding.id}, but the run that passed had an edit of {missing[-1][0]} that is not "
                "committed with it. Commit that edit. If the fix does not need it, undo it, run "
                f"`parity run {finding.row} --target {finding.target}` again and commit the new closing. If there is "
                f"no fix, delete this file and squash it out of the branch: `git reset --soft {base[:12]}`."
            )
            yield Violation(new[-1].path, Rule.UNCOMMITTED_FIX, message)
