"""What waits for a review in a working tree: edits that no revision covers, and undecided revisions."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from parity.errors import BadInput
from parity.review.diff.changes import Snapshot, change_between, change_of, differing_paths, touched_rows, tree_at
from parity.review.log.event_log import ApprovedChange, Finding, approved_changes
from parity.review.log.source_history import merge_base
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.coverage import Objection, affected_findings, coverage, needs_no_review, route_objection
from parity.review.policy.state import resolving_revision, state_of, unapproved_inputs, valid_closings
from parity.store.host.git import Repository
from parity.store.records.changes import changed_keys
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.review import Change, Revision, StoredEvent
from parity.store.workspace.items import Item, digest_at, inputs_of
from parity.store.workspace.protected import row_items
from parity.store.workspace.rows import row_path
from parity.store.workspace.signers import read_signers
from parity.store.workspace.tree import FOLDERS, CommitTree, Tree

_COMMITS_SEARCHED = 20


def uncovered_changes(log: WorkingEventLog, ref: str | None) -> list[Change]:
    """Return the edits since this branch left `ref`, or else the trunk, that no approved revision covers."""
    repository = log.workspace.need_repository("a revision")
    if ref:
        return _uncovered_since(log, repository, [merge_base(repository, ref)[1]])
    if log.head is None:
        return []
    head = log.head.commit
    if log.fork:
        # What was changed before there were signers needed nobody's approval.
        return _uncovered_since(
            log, repository, [log.fork, head] if _has_our_signers(log, repository, log.fork) else [head]
        )
    for commit in _recent_commits(log, repository, head):
        if found := _uncovered_since(log, repository, [commit]):
            return found
    return []


def _has_our_signers(log: WorkingEventLog, repository: Repository, commit: str) -> bool:
    then = {signer.key for signer in read_signers(tree_at(repository, commit))}
    return any(signer.key in then for signer in log.signers)


def _recent_commits(log: WorkingEventLog, repository: Repository, head: str) -> Iterator[str]:
    """Yield the bases to try when there is no trunk: HEAD, then the parents of the latest protected edits."""
    yield head
    folders = [repository.prefix + folder for folder in FOLDERS if folder != "findings"]
    output = repository.ask("log", "--first-parent", f"-{_COMMITS_SEARCHED}", "--format=%H", head, "--", *folders) or ""
    for commit in output.split():
        parent = repository.commit(f"{commit}^")
        if parent is None or not _has_our_signers(log, repository, parent):
            return
        yield parent


def _uncovered_since(log: WorkingEventLog, repository: Repository, commits: list[str]) -> list[Change]:
    """Return the uncovered edits since a base. `commits` are that base and, optionally, HEAD.

    An edit starts from HEAD's value if the guard would accept that value, and otherwise from the base's.
    """
    workspace, trees = log.workspace, [tree_at(repository, commit) for commit in dict.fromkeys(commits)]
    rows = touched_rows(workspace, {path for tree in trees for path in differing_paths(workspace, repository, tree)})
    committed = [Snapshot.of(tree, rows, tree.prefix) for tree in trees]
    base, head, now = committed[0], committed[-1], Snapshot.of(workspace, rows, repository.prefix)
    needed, added_targets = [], []
    for key in base.items | head.items | now.items:
        start = head if _may_land(log, key, base, head) else base
        if not _may_land(log, key, start, now):
            needed.append(change_between(key, start, now))
        elif key.kind == "target" and key in now.items and key not in base.items:
            added_targets.append(change_between(key, base, now))
    # A new target is free, but whoever approves a removal must see what takes its place.
    removes_target = any(change.key.kind == "target" and change.new is None for change in needed)
    return needed + added_targets if removes_target else needed


def _may_land(log: WorkingEventLog, key: Key, old: Snapshot, new: Snapshot) -> bool:
    """Return whether the guard would let a value go from one snapshot to the other."""
    if old.digest(key) == new.digest(key) or needs_no_review(log, key, old.items):
        return True
    return _is_covered(log, change_between(key, old, new), old.tree)


def _is_covered(log: WorkingEventLog, change: Change, start: Tree) -> bool:
    """Return whether revisions that were not yet approved in the commit `start` cover a change."""
    used = log.approved_in(start)
    unused = (each for each in log.approved_revisions([change.key]) if each.id not in used)
    named = {name for revision in unused for name in revision.event.findings}
    return coverage(log, change, used, unclosed_findings(log, change.key.row, named)).is_covered


def committed_inputs(log: WorkingEventLog, receipt: Receipt) -> dict[str, str | None]:
    """Return HEAD's digest of each input that differed in a run. A target that HEAD lacks gives none."""
    try:
        items = row_items(log.head, receipt.row) if log.head else {}
    except BadInput:
        return {}
    if Key.of("target", receipt.row, receipt.target) not in items:
        return {}
    head = inputs_of(items, receipt.row, receipt.target, receipt.identity.platform)
    return {key: head.get(key) for key in changed_keys(head, receipt.inputs)}


def uncovered_inputs(log: WorkingEventLog, receipt: Receipt) -> list[Key]:
    """Return the uncommitted edits of protected values that a run used, and that no approved revision covers."""
    if (head := log.head) is None:
        return []
    uncovered = []
    for name, committed in committed_inputs(log, receipt).items():
        key = Key(name)
        if key.kind == "quantized" and committed is None and not log.approved_revisions([key]):
            continue  # a target's first golden needs no review
        # A revision starts from the trunk's value if HEAD's own was never approved.
        starts = (committed, *log.trunk_values(key))
        changes = (Change(key, row_path(receipt.row), old, receipt.inputs.get(key)) for old in starts)
        if not any(_is_covered(log, change, head) for change in changes):
            uncovered.append(key)
    return uncovered


def unclosed_findings(log: WorkingEventLog, row: str, named: set[str]) -> list[Finding]:
    """Return a row's findings as the guard will see them: the named ones, and those that the trunk has not closed."""
    return [each for each in log.findings_of(row) if each.id in named or not _closed_on_trunk(log, each)]


def _closed_on_trunk(log: WorkingEventLog, finding: Finding) -> bool:
    records = [closing.path for closing in valid_closings(log, finding)]
    if revision := resolving_revision(log, finding):
        records += [approval.path for approval in log.approvals(revision)]
    return any(tree.has(path) for tree in log.trunks() for path in records)


def current_inputs(log: WorkingEventLog, finding: Finding) -> dict[str, str]:
    """Return the digests that a run of the finding's target would rest on now."""
    return inputs_of(log.items(finding.row), finding.row, finding.target, finding.first.platform)


def changed_inputs(log: WorkingEventLog, finding: Finding) -> list[Key]:
    """Return the keys whose values are no longer those that the finding failed with."""
    return sorted(map(Key, changed_keys(finding.first.inputs, current_inputs(log, finding))))


def changes_since_failure(log: WorkingEventLog, finding: Finding, *, supersede: bool) -> list[Change]:
    """Return the changes that were made without naming a finding, as when it was opened on another branch."""
    items, first = log.items(finding.row), finding.first
    changed = changed_inputs(log, finding)
    same_inputs = not any(key.kind in ("pin", "prompts") for key in changed)
    if not supersede and finding.target_key in items:
        changed = unapproved_inputs(log, finding, current_inputs(log, finding), first.platform)
    found = []
    for key in changed:
        old = _as_it_failed(log, finding, key)
        refresh = same_inputs and key.is_golden and bool(old and digest_at(items, key))
        found.append(replace(change_of(key, old, items.get(key)), refresh=refresh))
    return found


def _as_it_failed(log: WorkingEventLog, finding: Finding, key: Key) -> Item | None:
    """Return a value as it was at the failure, which stores only its digest, from a revision or a recent commit."""
    if (digest := finding.first.inputs.get(key)) is None:
        return None
    for _, change in approved_changes(log, key):
        if change.old == digest:
            return Item(change.path, digest, change.before)
    if repository := log.workspace.repository:
        for commit in repository.commits_changing(row_path(finding.row), _COMMITS_SEARCHED):
            with suppress(BadInput):
                items = row_items(CommitTree(repository, commit), finding.row)
                if digest_at(items, key) == digest:
                    return items[key]
    return Item(row_path(finding.row), digest)


def awaiting_review(log: WorkingEventLog) -> list[StoredEvent[Revision]]:
    """Return the validly signed revisions that nobody has reviewed and that still apply."""
    undecided = (each for each in log.revisions if not each.event.recovery and not log.reviews(each))
    return [each for each in undecided if not log.trust.why_untrusted(each) and still_applies(log, each.event)]


def still_applies(log: WorkingEventLog, revision: Revision) -> bool:
    """Return whether approving a revision would do anything: its edits are here, or its golden can be installed."""
    for change in revision.changes:
        try:
            now = log.digest(change.key)
        except BadInput:  # an unreadable row is reported as such, and hides no revision
            return True
        if change.key in revision.staged and now in (change.old, None):
            return True
        later = (each for other in log.revisions for each in other.event.changes if each.key == change.key)
        if now == change.new or any((each.old, each.new) == (change.new, now) for each in later):
            return True
    return False


def objections_to(log: WorkingEventLog, revision: StoredEvent[Revision]) -> list[Objection]:
    """Return the reasons for which the guard would block a revision even once it and its own diagnosis are approved."""
    found, log = [], log.assuming_approved(revision.event.diagnosis)
    unclosed = cache(lambda row: unclosed_findings(log, row, set(revision.event.findings)))
    for change in revision.event.changes:
        findings = unclosed(change.key.row)
        found.append(route_objection(log, [ApprovedChange(revision, change)], findings, refresh=False))
    return [each for each in found if each]


def unnamed_findings(log: WorkingEventLog, revision: Revision) -> list[str]:
    """Return the open findings that a revision bears on without naming them."""
    names = set()
    for change in revision.changes:
        others = [each for each in log.findings_of(change.key.row) if each.id not in revision.findings]
        affected = affected_findings(log, revision, [change], others)
        names |= {finding.id for finding in affected if state_of(log, finding).is_open}
    return sorted(names)
