"""Finding the edits in a working tree that no approved revision covers yet."""

from collections.abc import Iterator

from parity.errors import BadInput
from parity.host.git import Repository
from parity.review.diff.changes import (
    Snapshot,
    change_between,
    differing_paths,
    touched_rows,
    tree_at,
)
from parity.review.log.event_log import Finding
from parity.review.log.trunk import merge_base
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.closings import valid_closings
from parity.review.policy.coverage import coverage, needs_no_review
from parity.review.policy.state import resolving_revision
from parity.schema.changes import changed_keys
from parity.schema.keys import Key
from parity.schema.receipt import Receipt
from parity.schema.review import Change
from parity.workspace.items import inputs_of
from parity.workspace.protected import row_items
from parity.workspace.rows import row_path
from parity.workspace.signers import read_signers
from parity.workspace.tree import FOLDERS, Tree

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
