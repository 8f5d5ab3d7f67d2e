"""Which source files a run was made from, whether a fix reached a commit, and whether it was undone."""

from parity.review.log.event_log import EventLog, Finding
from parity.review.log.source_history import SourceHistory, Versions, differing
from parity.review.policy.permissions import valid_approvals
from parity.store.host.files import sha256
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.review import Closing, Failure, FixedFile, Passed, StoredEvent
from parity.store.workspace.row_kind import kind_of
from parity.store.workspace.tree import CommitTree

_MAX_FIXED_FILES = 200


def _hashed_files(log: EventLog, history: SourceHistory, receipt: Receipt) -> dict[str, str]:
    """Return the SHA-256 of each file that a receipt shows its run to have used, by path."""
    return _tested_sources(log, history, receipt) | _dump_file(log, history, receipt)


def _tested_sources(log: EventLog, history: SourceHistory, receipt: Receipt) -> dict[str, str]:
    pin = log.items(receipt.row).get(Key.of("pin", receipt.row))
    sources = kind_of(receipt).tested_sources(log.trees[0], pin.value, receipt.identity) if pin else {}
    return {history.repository.prefix + path: found for path, found in sources.items()}


def _dump_file(log: EventLog, history: SourceHistory, receipt: Receipt) -> dict[str, str]:
    target = log.items(receipt.row).get(Key.of("target", receipt.row, receipt.target))
    if target and receipt.identity.dump and (path := target.value.get("path")):
        return {history.repository.prefix + path.removeprefix("./"): receipt.identity.dump}
    return {}


def _revision(history: SourceHistory, receipt: Receipt) -> str | None:
    """Return the commit that a run started from, if this clone has it."""
    return history.repository.commit(receipt.source.revision) if receipt.source and receipt.source.revision else None


def _versions_in_run(log: EventLog, history: SourceHistory, receipt: Receipt, commit: str) -> Versions:
    """Return the files as the run had them. `commit` is the one that it started from."""
    committed = history.in_commit(commit)
    versions = committed | (receipt.source.uncommitted if receipt.source else {})
    tested = _tested_sources(log, history, receipt)
    for path, found in _hashed_files(log, history, receipt).items():
        if path in committed and versions[path] == committed[path]:
            data = history.repository.contents([committed[path]])[committed[path]]
            if found not in (sha256(data), sha256(data.replace(b"\r\n", b"\n"))):
                versions[path] = found
        elif path in tested and path not in versions and history.can_be_added(path):
            versions[path] = found
    return {path: version for path, version in versions.items() if version}


def _sources_among(log: EventLog, history: SourceHistory, receipt: Receipt, paths: set[str]) -> set[str]:
    """Return those of some files that the run's target is made of: its `sources`, or else any source file."""
    target = log.items(receipt.row).get(Key.of("target", receipt.row, receipt.target))
    patterns = target.value.get("sources", ()) if target else ()
    named = {path for pattern in patterns for path in history.repository.matching(pattern)}
    sources = named if patterns else set(filter(history.is_source, paths))
    return paths & (sources | _hashed_files(log, history, receipt).keys())


def unlanded_sources(log: EventLog, receipt: Receipt, fork: str | None) -> dict[str, str | None]:
    """Return the trunk's version of each source file that a run had in another version."""
    if (history := log.history) is None or (commit := _revision(history, receipt)) is None:
        return {}
    trunk = history.in_commit((fork and history.repository.ask("merge-base", fork, commit)) or commit)
    ran = _versions_in_run(log, history, receipt, commit)
    return {path: trunk.get(path) for path in sorted(_sources_among(log, history, receipt, differing(trunk, ran)))}


def fix_of(log: EventLog, finding: Finding, passed: Receipt, *, is_product_fault: bool) -> list[FixedFile]:
    """Return the source files that may have turned a finding's failure into this pass."""
    if (history := log.history) is None or not (passed.source and passed.source.revision):
        return []
    if (commit := _revision(history, passed) or history.repository.commit("HEAD")) is None:
        return []
    committed, ran = history.in_commit(commit), _versions_in_run(log, history, passed, commit)
    failed = finding.opening_receipt()
    failed_at = failed and _revision(history, failed)
    failing = _versions_in_run(log, history, failed, failed_at) if failed and failed_at else committed

    def fixed(path: str, *, required: bool = False) -> FixedFile:
        others = dict.fromkeys([committed.get(path), failing.get(path)])
        return FixedFile(path, [version for version in others if version != ran.get(path)], required)

    uncommitted = _sources_among(log, history, passed, differing(committed, ran))
    untracked = uncommitted - committed.keys() - _tested_sources(log, history, passed).keys()
    changed = _sources_among(log, history, passed, differing(failing, ran))
    # A local edit that the failing run had too is no part of the fix.
    failing_edits = failed.source.uncommitted.items() if failed and failed.source else set()
    edited = {path for path in uncommitted - untracked if (path, ran.get(path)) not in failing_edits}
    if edited or not is_product_fault:
        return [fixed(path, required=True) for path in sorted(edited)]
    # An untracked file is more likely a log than a fix, where something else is known to have changed.
    if failed and _software(failed) != _software(passed):
        changed -= untracked
    return [fixed(path) for path in sorted(changed)] if len(changed) <= _MAX_FIXED_FILES else []


def _software(receipt: Receipt) -> object:
    return receipt.identity.executables, receipt.identity.dump, receipt.identity.runtime


def missing_from(versions: Versions, fix: list[FixedFile]) -> list[str]:
    """Return the files that show a fix to be absent. A later edit, as in a rebase, leaves it present."""
    unfixed = [each for each in fix if versions.get(each.path) in each.without]
    return [each.path for each in unfixed if each.required or len(unfixed) == len(fix)]


def is_fix_present(log: EventLog, closing: StoredEvent[Closing]) -> bool:
    """Return whether a closing's fix is in the working tree, or was in a commit together with the closing."""
    fix, history, tree = closing.event.fix, log.history, log.trees[0]
    if not fix or history is None:
        return True
    head = next((each.commit for each in log.trees if isinstance(each, CommitTree)), None)
    if head and not missing_from(history.in_commit(head), fix):
        return True
    if not isinstance(tree, CommitTree) and not missing_from(history.on_disk([each.path for each in fix]), fix):
        return True
    if head is None or (added := history.added_in(history.repository.prefix + closing.path, head)) is None:
        return False
    # A merge may bring the closing, its fix and the fix's undoing at once. The trunk then never had the fix.
    paths = {each.path for each in fix}
    commits = [added, *(edit.commit for edit in history.edits(added, head) if edit.path in paths)]
    return any(not missing_from(history.in_commit(commit), fix) for commit in commits)


def why_failure_returned(log: EventLog, finding: Finding, receipt: Receipt, head: CommitTree | None) -> str | None:
    """Return the sign, if there is one, that a failure went away and came back since its last approved diagnosis."""
    passes, standing = [each.event for each in log.of(finding.id, Passed)], valid_approvals(log, finding)
    tallies = [*(each.tally for each in finding.failures), *(each.tally for each in passes)]
    has_passed = any(all(each.review.id in passed.follows for each in standing) for passed in passes)
    if has_passed and not any(tally and tally.flaky for tally in tallies):
        return "the target has passed in between"
    if (history := log.history) is None or head is None:
        return None
    repository = history.repository
    if repository.is_shallow():
        return "a shallow clone cannot show otherwise (check out with fetch-depth: 0)"
    reviews = (review for diagnosis in log.all_diagnoses(finding.id) for review in log.all_reviews(diagnosis))
    approvals = [each for each in reviews if each.event.decision == "approve"]
    if not all(head.has(each.path) for each in approvals):
        return None
    approved_in = {history.added_in(repository.prefix + each.path, head.commit) for each in approvals}
    edits = list(history.edits(_first_failing_commit(log, history, finding, head.commit), head.commit))
    watched = _sources_among(log, history, receipt, {edit.path for edit in edits})
    dump = _dump_file(log, history, receipt)
    if dump.keys() & history.in_commit(head.commit).keys():  # a committed dump is all that its target runs
        watched &= dump.keys()
    returned = history.changed_back(edits, watched, head.commit, forgiven_at=approved_in)
    return f"{min(returned)} was changed and then changed back" if returned else None


def _first_failing_commit(log: EventLog, history: SourceHistory, finding: Finding, head: str) -> str:
    repository, failed = history.repository, finding.opening_receipt()
    if failed and (commit := _revision(history, failed)) and repository.ask("merge-base", commit, head) == commit:
        return commit
    added = history.added_in(repository.prefix + log.of(finding.id, Failure)[0].path, head) or head
    return repository.commit(f"{added}^") or added
