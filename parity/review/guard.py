"""The guard, which compares the working tree with a base branch and reports what breaks `policy/rules.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from parity.errors import BadInput, CannotRun
from parity.host.git import Repository
from parity.review.diff.changes import Snapshot, change_between, differing_paths, touched_rows, tree_at
from parity.review.log.event_log import EventLog
from parity.review.log.events import event_id, event_paths
from parity.review.log.source_history import SourceHistory
from parity.review.log.trunk import merge_base
from parity.review.policy.coverage import needs_no_review
from parity.review.policy.finding_checks import uncommitted_fixes, unreviewed_findings
from parity.review.policy.record_checks import damaged_records, invalid_events
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.value_checks import BaseBranch, check_change
from parity.review.signing.trust import Trust, active_signers, has_one_person
from parity.schema.review import Change, Diagnosis, Revision
from parity.workspace.root import Workspace
from parity.workspace.signers import read_policy, read_signers
from parity.workspace.tree import CommitTree

_POINTER_BYTES = 200


@dataclass(frozen=True, slots=True)
class GuardResult:
    violations: list[Violation]
    """Everything that must be mended before the working tree may merge."""
    freed: list[Change] = field(default_factory=list)
    """The changes that land without a review because of the policy `free_engine_location`."""
    signed: list[str] = field(default_factory=list)
    """The IDs of the diagnoses and revisions that the change brings."""


def guard(workspace: Workspace, ref: str) -> GuardResult:
    """Check whether the working tree may merge into `ref`."""
    repository = workspace.need_repository("the guard")
    try:
        return _guard(workspace, repository, ref)
    except CannotRun as error:
        raise BadInput(f"{error} The guard needs git and OpenSSH's ssh-keygen.") from None


def _guard(workspace: Workspace, repository: Repository, ref: str) -> GuardResult:
    tip_commit, base_commit = merge_base(repository, ref)
    base = tree_at(repository, base_commit)
    tip = base if tip_commit == base_commit else tree_at(repository, tip_commit)
    differing = differing_paths(workspace, repository, base)
    _refuse_pointers(workspace, base)
    damaged = damaged_records(workspace, repository, base, tip_commit, differing)
    if links := _links(workspace, differing):
        return GuardResult(links + damaged)

    signers, policy = read_signers(tip), read_policy(tip)
    landed_ids = frozenset(event_id(path) for tree in (tip, base) for path in event_paths(tree))
    trust = Trust(active_signers(signers), policy.self_review, landed_ids, sole_signer=has_one_person(signers))
    history = SourceHistory(repository)
    log = EventLog([workspace, tip, base], trust, [each.path for each in damaged], history)
    landed = EventLog([tip, base], trust, history=history)
    invalid = invalid_events(log, workspace, base_commit, has_signers=bool(signers))

    rows = touched_rows(workspace, differing)
    forked, new = Snapshot.of(base, rows, base.prefix), Snapshot.of(workspace, rows, repository.prefix)
    old = forked if tip is base else Snapshot.of(tip, rows, tip.prefix)
    changes = list(_uncovered_changes(log, BaseBranch(ref, landed, policy), forked, old, new))
    violations = [
        *damaged,
        *invalid,
        *unreviewed_findings(log, landed, history, base_commit),
        *uncommitted_fixes(log, history, base_commit),
        *(each for each in changes if isinstance(each, Violation)),
    ]
    signed = [name for name, each in log.events.items() if isinstance(each.event, Diagnosis | Revision)]
    freed = [each for each in changes if isinstance(each, Change)]
    return GuardResult(violations, freed, [name for name in signed if name not in landed_ids])


def _uncovered_changes(
    log: EventLog, base: BaseBranch, forked: Snapshot, old: Snapshot, new: Snapshot
) -> Iterator[Violation | Change]:
    """Check each value that this branch changed, starting from the base's latest value, which a merge replaces."""
    in_base = forked.items | old.items
    for key in forked.items | new.items:
        if new.digest(key) in (forked.digest(key), old.digest(key)) or needs_no_review(base.log, key, in_base):
            continue
        change, changed_in_base = change_between(key, old, new), forked.digest(key) != old.digest(key)
        if found := check_change(log, base, change, changed_in_base=changed_in_base):
            yield found


def _links(workspace: Workspace, differing: set[str]) -> list[Violation]:
    """Report protected files that are symbolic links, whose targets could change without a trace in git."""
    message = "a protected file was replaced by a symbolic link, which no revision can cover. Put the file itself here."
    watched = filter(_may_be_protected, sorted(differing))
    return [Violation(path, Rule.LINK, message) for path in watched if workspace.is_link(path) and workspace.has(path)]


def _may_be_protected(path: str) -> bool:
    """Return whether a file may hold a protected value. models/ often also holds weights, or links to them."""
    if path.startswith("models/"):
        return path.endswith(".toml") and path.count("/") == 1
    return not path.endswith(".md")


def _refuse_pointers(workspace: Workspace, base: CommitTree) -> None:
    """Raise BadInput if a golden is a Git LFS pointer, even one that this branch leaves unchanged."""
    for path in base.list("goldens"):
        if base.blobs[path].size < _POINTER_BYTES and (workspace.root / path).is_file():
            workspace.read(path)
