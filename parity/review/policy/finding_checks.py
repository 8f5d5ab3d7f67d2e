"""The guard's checks of findings: a change may not bring the finding that excuses it, or a closing without its fix."""

from collections.abc import Iterator

from parity.review.log.event_log import EventLog, Finding
from parity.review.log.source_history import SourceHistory
from parity.review.policy.fixes import missing_from
from parity.review.policy.permissions import valid_approvals
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.state import state_of
from parity.schema.review import Closing
from parity.workspace.protected import row_items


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
