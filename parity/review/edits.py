"""Which protected edits a new revision has to cover, and what stands against one."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from parity.errors import BadInput
from parity.host.git import Repository
from parity.review.chains import ApprovedChange, approved_links, routes
from parity.review.changes import (
    Snapshot,
    change_between,
    change_of,
    differing_paths,
    digest_at,
    is_free,
    touched_rows,
    tree_at,
)
from parity.review.closings import sound_closings, unapproved_inputs
from parity.review.log.event_log import Finding
from parity.review.log.events import StoredEvent
from parity.review.rules import Objection, affected_findings, route_objection
from parity.review.state import resolving_revision, state_of
from parity.review.trunk import merge_base
from parity.review.working_log import WorkingEventLog
from parity.schema.changes import changed_keys
from parity.schema.review import Change, Revision
from parity.workspace.items import GOLDEN_KINDS, Item, inputs_of, split_key
from parity.workspace.protected import row_items
from parity.workspace.rows import row_path
from parity.workspace.signers import read_signers
from parity.workspace.tree import FOLDERS, CommitTree

_LOOK_BACK = 20


def uncovered(desk: WorkingEventLog, ref: str | None) -> list[Change]:
    """The edits since this branch left `ref`, or else the trunk, that no approved revision covers."""
    repository = desk.workspace.need_repository("a revision")
    if ref:
        return _uncovered(desk, repository, [merge_base(repository, ref)[1]])
    if desk.head is None:
        return []
    head = desk.head.commit
    if desk.fork:
        # What was changed before there were signers needed nobody's approval.
        return _uncovered(
            desk, repository, [desk.fork, head] if _has_our_signers(desk, repository, desk.fork) else [head]
        )
    for commit in _recent_commits(desk, repository, head):
        if found := _uncovered(desk, repository, [commit]):
            return found
    return []


def _has_our_signers(desk: WorkingEventLog, repository: Repository, commit: str) -> bool:
    then = {signer.key for signer in read_signers(tree_at(repository, commit))}
    return any(signer.key in then for signer in desk.signers)


def _recent_commits(desk: WorkingEventLog, repository: Repository, head: str) -> Iterator[str]:
    """With no trunk to compare with: HEAD, and then the commits before its last edits."""
    yield head
    folders = [repository.prefix + folder for folder in FOLDERS if folder != "findings"]
    log = repository.ask("log", "--first-parent", f"-{_LOOK_BACK}", "--format=%H", head, "--", *folders) or ""
    for commit in log.split():
        parent = repository.commit(f"{commit}^")
        if parent is None or not _has_our_signers(desk, repository, parent):
            return
        yield parent


def _uncovered(desk: WorkingEventLog, repository: Repository, commits: list[str]) -> list[Change]:
    """`commits` are the base and, if given, HEAD. An edit starts from HEAD's value only where that one may land."""
    workspace, trees = desk.workspace, [tree_at(repository, commit) for commit in dict.fromkeys(commits)]
    rows = touched_rows(workspace, {path for tree in trees for path in differing_paths(workspace, repository, tree)})
    committed = [Snapshot.of(tree, rows, tree.prefix) for tree in trees]
    base, head, now = committed[0], committed[-1], Snapshot.of(workspace, rows, repository.prefix)
    needed, added_targets = [], []
    for key in base.items | head.items | now.items:
        start = head if _may_land(desk, key, base, head) else base
        if not _may_land(desk, key, start, now):
            needed.append(change_between(key, start, now))
        elif key.startswith("target:") and key in now.items and key not in base.items:
            added_targets.append(change_between(key, base, now))
    # A new target is free, but whoever approves a removal must see what takes its place.
    removes_target = any(change.key.startswith("target:") and change.new is None for change in needed)
    return needed + added_targets if removes_target else needed


def _may_land(desk: WorkingEventLog, key: str, old: Snapshot, new: Snapshot) -> bool:
    if old.digest(key) == new.digest(key) or is_free(desk, key, old.items):
        return True
    refresh = change_between(key, old, new).refresh
    for route in routes(desk, key, old.digest(key), new.digest(key), desk.spent(old.tree)):
        named = {name for link in route for name in link.revision.event.findings}
        if not route_objection(desk, route, _live(desk, split_key(key)[1], named), refresh=refresh):
            return True
    return False


def _live(desk: WorkingEventLog, row: str, named: set[str]) -> list[Finding]:
    """The row's findings as the guard will see them: without those that the trunk has closed."""
    return [each for each in desk.findings_of(row) if each.id in named or not _closed_on_trunk(desk, each)]


def _closed_on_trunk(desk: WorkingEventLog, finding: Finding) -> bool:
    records = [closing.path for closing in sound_closings(desk, finding)]
    if revision := resolving_revision(desk, finding):
        records += [approval.path for approval in desk.approvals(revision)]
    return any(tree.has(path) for tree in desk.trunks() for path in records)


def objections(desk: WorkingEventLog, revision: StoredEvent[Revision]) -> list[Objection]:
    """What the guard would say against it as things stand, even once it is approved."""
    found = []
    for change in revision.event.changes:
        live = _live(desk, split_key(change.key)[1], set(revision.event.findings))
        found.append(route_objection(desk, [ApprovedChange(revision, change)], live, refresh=False))
    return [each for each in found if each]


def unnamed_findings(desk: WorkingEventLog, revision: Revision) -> list[str]:
    """The open findings that a revision bears on without naming them."""
    names = set()
    for change in revision.changes:
        others = [each for each in desk.findings_of(split_key(change.key)[1]) if each.id not in revision.findings]
        affected = affected_findings(desk, revision, [change], others)
        names |= {finding.id for finding in affected if state_of(desk, finding).is_open}
    return sorted(names)


def applies(desk: WorkingEventLog, revision: Revision) -> bool:
    """Whether approving it would still do anything: its edits are here, or its golden can be installed."""
    for change in revision.changes:
        try:
            now = desk.digest(change.key)
        except BadInput:  # an unreadable row is reported as such, and hides no revision
            return True
        if change.key in revision.staged and now in (change.old, None):
            return True
        later = (each for other in desk.revisions for each in other.event.changes if each.key == change.key)
        if now == change.new or any((each.old, each.new) == (change.new, now) for each in later):
            return True
    return False


def awaiting_review(desk: WorkingEventLog) -> list[StoredEvent[Revision]]:
    """The revisions that nobody has decided on, and that are still worth deciding."""
    undecided = (each for each in desk.revisions if not each.event.recovery and not desk.reviews(each))
    return [each for each in undecided if not desk.trust.flaw(each) and applies(desk, each.event)]


def current_inputs(desk: WorkingEventLog, finding: Finding) -> dict[str, str]:
    return inputs_of(desk.items(finding.row), finding.row, finding.target, finding.first.platform)


def moved_inputs(desk: WorkingEventLog, finding: Finding) -> list[str]:
    """The keys whose values are no longer those that the finding failed with."""
    return sorted(changed_keys(finding.first.inputs, current_inputs(desk, finding)))


def since_failure(desk: WorkingEventLog, finding: Finding, *, supersede: bool) -> list[Change]:
    """Changes that were made without regard to a finding, as when it was opened on another branch."""
    items, first = desk.items(finding.row), finding.first
    moved = moved_inputs(desk, finding)
    same_inputs = not any(key.startswith(("pin:", "prompts:")) for key in moved)
    if not supersede and f"target:{finding.row}/{finding.target}" in items:
        moved = unapproved_inputs(desk, finding, current_inputs(desk, finding), first.platform)
    found = []
    for key in moved:
        old = _as_it_failed(desk, finding, key)
        refresh = same_inputs and split_key(key)[0] in GOLDEN_KINDS and bool(old and digest_at(items, key))
        found.append(replace(change_of(key, old, items.get(key)), refresh=refresh))
    return found


def _as_it_failed(desk: WorkingEventLog, finding: Finding, key: str) -> Item | None:
    """A failure holds only digests. A later revision, or a recent commit of the row, still shows the value."""
    if (digest := finding.first.inputs.get(key)) is None:
        return None
    for _, change in approved_links(desk, key):
        if change.old == digest:
            return Item(change.path, digest, change.before)
    if repository := desk.workspace.repository:
        log = repository.ask("log", f"-{_LOOK_BACK}", "--format=%H", "--", repository.prefix + row_path(finding.row))
        for commit in (log or "").split():
            with suppress(BadInput):
                items = row_items(CommitTree(repository, commit), finding.row)
                if digest_at(items, key) == digest:
                    return items[key]
    return Item(row_path(finding.row), digest)
