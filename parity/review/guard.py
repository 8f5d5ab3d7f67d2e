"""The guard: compares the working tree with a base, and gathers what breaks the rules."""

from collections.abc import Iterator

from parity.errors import BadInput, CannotRun
from parity.host.git import Repository
from parity.review.changes import Snapshot, change_between, differing_paths, is_free, touched_rows, tree_at
from parity.review.coverage import Coverage
from parity.review.excuses import uncommitted_fixes, unreviewed_findings
from parity.review.history import SourceHistory
from parity.review.log.event_log import EventLog
from parity.review.log.events import event_id, event_paths
from parity.review.records import Violation, damaged_records, unsound_events
from parity.review.signing.trust import Trust
from parity.review.trunk import merge_base
from parity.workspace.root import Workspace
from parity.workspace.signers import read_policy, read_signers
from parity.workspace.tree import CommitTree

_POINTER_BYTES = 200


def guard(workspace: Workspace, ref: str) -> list[Violation]:
    repository = workspace.need_repository("the guard")
    try:
        return _guard(workspace, repository, ref)
    except CannotRun as error:
        raise BadInput(f"{error} The guard needs git and OpenSSH's ssh-keygen.") from None


def _guard(workspace: Workspace, repository: Repository, ref: str) -> list[Violation]:
    tip_commit, base_commit = merge_base(repository, ref)
    base = tree_at(repository, base_commit)
    tip = base if tip_commit == base_commit else tree_at(repository, tip_commit)
    differing = differing_paths(workspace, repository, base)
    _refuse_pointers(workspace, base)
    damaged = damaged_records(workspace, repository, base, tip_commit, differing)
    if links := _links(workspace, differing):
        return links + damaged

    signers = read_signers(tip)
    landed = frozenset(event_id(path) for tree in (tip, base) for path in event_paths(tree))
    trust = Trust([signer for signer in signers if signer.active], read_policy(tip).self_review, landed)
    history = SourceHistory(repository)
    book = EventLog([workspace, tip, base], trust, [each.path for each in damaged], history)
    unsound = unsound_events(book, workspace, base_commit, has_signers=bool(signers))

    rows = touched_rows(workspace, differing)
    forked, new = Snapshot.of(base, rows, base.prefix), Snapshot.of(workspace, rows, repository.prefix)
    old = forked if tip is base else Snapshot.of(tip, rows, tip.prefix)
    coverage = Coverage(book, EventLog([tip, base], trust, history=history), ref)
    excuses = [
        *unreviewed_findings(book, coverage.landed, history, base_commit),
        *uncommitted_fixes(book, history, base_commit),
    ]
    return [*damaged, *unsound, *excuses, *_uncovered(coverage, forked, old, new)]


def _uncovered(coverage: Coverage, forked: Snapshot, old: Snapshot, new: Snapshot) -> Iterator[Violation]:
    """What this branch changed, starting from the tip's value: that is what merging it would replace."""
    in_base = forked.items | old.items
    for key in forked.items | new.items:
        if new.digest(key) in (forked.digest(key), old.digest(key)) or is_free(coverage.landed, key, in_base):
            continue
        changed_in_base = forked.digest(key) != old.digest(key)
        if violation := coverage.violation(change_between(key, old, new), changed_in_base=changed_in_base):
            yield violation


def _links(workspace: Workspace, differing: set[str]) -> list[Violation]:
    """What a link points to could change later without a trace in the workspace."""
    message = "a protected file was replaced by a symbolic link, which no revision can cover. Put the file itself here."
    watched = filter(_may_be_protected, sorted(differing))
    return [Violation(path, "link", message) for path in watched if workspace.is_link(path) and workspace.has(path)]


def _may_be_protected(path: str) -> bool:
    """An engine's repository often keeps weights, and links to them, in models/ too."""
    if path.startswith("models/"):
        return path.endswith(".toml") and path.count("/") == 1
    return not path.endswith(".md")


def _refuse_pointers(workspace: Workspace, base: CommitTree) -> None:
    """Reading a pointer is an error, and a golden that was committed as one would otherwise go unread."""
    for path in base.list("goldens"):
        if base.blobs[path].size < _POINTER_BYTES and (workspace.root / path).is_file():
            workspace.read(path)
