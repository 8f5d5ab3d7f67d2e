"""The guard: every protected change is covered exactly, old value to new, by a new approved revision."""

from collections.abc import Iterator
from dataclasses import dataclass
from shlex import quote

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.host.git import Repository
from parity.review import changes
from parity.review.book import Book, Finding
from parity.review.chains import routes
from parity.review.events import RECORD, event_paths
from parity.review.records import Violation, damaged_records, unsound_events
from parity.review.rules import objection
from parity.review.state import state_of
from parity.review.trust import Trust
from parity.schema.review import Change
from parity.workspace.items import split_key
from parity.workspace.root import Workspace
from parity.workspace.signers import read_policy, read_signers
from parity.workspace.tree import CommitTree

_POINTER_BYTES = 200
_NAMES = {"row": "owner", "prompts": "prompts", "workspace": "workspace's folder"}


def guard(workspace: Workspace, ref: str) -> list[Violation]:
    repository = workspace.need_repository("the guard")
    try:
        return _guard(workspace, repository, ref)
    except CannotRun as error:
        raise BadInput(f"{error} The guard needs git and OpenSSH's ssh-keygen.") from None


def merge_base(repository: Repository, ref: str) -> tuple[str, str]:
    """The commit that `ref` names, and where HEAD left it."""
    if repository.is_shallow():
        raise BadInput(
            "this is a shallow clone, which hides history. "
            "Run `git fetch --unshallow`, or check out with fetch-depth: 0."
        )
    if not (tip := repository.commit(ref)):
        raise BadInput(f"unknown base '{ref}'. Fetch it, or name a commit that this clone has, such as origin/main.")
    if not (base := repository.ask("merge-base", tip, "HEAD")):
        raise BadInput(f"HEAD shares no history with the base '{ref}'. Name the branch that this one will merge into.")
    return tip, base


def _guard(workspace: Workspace, repository: Repository, ref: str) -> list[Violation]:
    tip_commit, base_commit = merge_base(repository, ref)
    base = changes.tree_at(workspace, repository, base_commit)
    tip = base if tip_commit == base_commit else changes.tree_at(workspace, repository, tip_commit)
    differing = changes.differing_paths(workspace, repository, base)
    links = _links(workspace, differing)
    _refuse_pointers(workspace, base)
    damaged = damaged_records(workspace, repository, base, tip_commit, differing)

    signers = read_signers(tip)
    landed = frozenset(
        match["id"] for tree in (tip, base) for path in event_paths(tree) if (match := RECORD.fullmatch(path))
    )
    trust = Trust([signer for signer in signers if signer.active], read_policy(tip).self_review, landed)
    book = Book([workspace, tip, base], trust, skip=[each.path for each in damaged])
    if links:
        return links + damaged
    check = _Coverage(book, Book([tip, base], trust), ref)
    found = (check.violation(change) for change in _changes(workspace, repository, base, tip, differing))
    return [*damaged, *unsound_events(book, workspace, bool(signers)), *filter(None, found)]


def _links(workspace: Workspace, differing: set[str]) -> list[Violation]:
    """What a link points to could change later without a trace in the workspace."""
    message = "a protected file was replaced by a symbolic link, which no revision can cover. Put the file itself here."
    watched = (
        path
        for path in sorted(differing)
        if not path.endswith(".md")
        and (not path.startswith("models/") or (path.endswith(".toml") and path.count("/") == 1))
    )
    return [Violation(path, "link", message) for path in watched if workspace.is_link(path) and workspace.has(path)]


def _refuse_pointers(workspace: Workspace, base: CommitTree) -> None:
    """Reading a pointer is an error, and a golden that was committed as one would otherwise go unread."""
    for path, blob in base.blobs.items():
        if (
            blob.size < _POINTER_BYTES
            and path.startswith("goldens/")
            and "/." not in path
            and (workspace.root / path).is_file()
        ):
            workspace.read(path)


def _changes(
    workspace: Workspace, repository: Repository, base: CommitTree, tip: CommitTree, differing: set[str]
) -> Iterator[Change]:
    """What this branch changed, starting from the tip's value: that is what merging it would replace."""
    rows = changes.touched_rows(workspace, differing)
    forked, new = changes.items_of(base, rows, base.prefix), changes.items_of(workspace, rows, repository.prefix)
    old = forked if tip is base else changes.items_of(tip, rows, tip.prefix)
    for key in forked | new:
        if changes.digest_at(new, key) in (changes.digest_at(forked, key), changes.digest_at(old, key)):
            continue
        if not changes.is_free(key, forked | old):
            before, after = changes.golden_at(tip, old, key), changes.golden_at(workspace, new, key)
            yield replace(
                changes.change_of(key, old.get(key), new.get(key)),
                refresh=changes.refreshes(key, old, new, before, after),
            )


@dataclass
class _Coverage:
    book: Book
    landed: Book
    ref: str

    def violation(self, change: Change) -> Violation | None:
        spent = {each.id for each in self.landed.approved_revisions([change.key])}
        covering = [
            route for route in routes(self.book, change.key, change.old, spent) if route[-1][1].new == change.new
        ]
        if not covering:
            return Violation(change.path, *self._uncovered(change, spent))
        live, objections = self._live(split_key(change.key)[1]), []
        for route in covering:
            # The author's word on what is a refresh is not taken: the guard has compared the two goldens itself.
            steps = [(filed, replace(step, refresh=step.refresh or change.refresh)) for filed, step in route]
            found = ((filed, objection(self.book, filed.event, step, live)) for filed, step in steps)
            objections.append(next(((filed, broken) for filed, broken in found if broken), None))
        if None in objections or not (worst := objections[0]):
            return None
        filed, (rule, reason) = worst
        advice = "Have the finding's diagnosis approved, then name it with --finding in a new revision."
        return Violation(
            change.path, rule, f"{describe(change)}, and revision {filed.short} is approved. But {reason}. {advice}"
        )

    def _live(self, row: str) -> list[Finding]:
        """The row's findings, apart from those that the base had already closed."""
        return [
            finding
            for finding in self.book.findings.values()
            if finding.row == row
            and (
                finding.id not in self.landed.findings
                or state_of(self.landed, self.landed.findings[finding.id]).is_open
            )
        ]

    def _uncovered(self, change: Change, spent: set[str]) -> tuple[str, str]:
        what = describe(change)
        revise = f"`parity revise --base {quote(self.ref)} --reason TEXT`"
        exact = [
            filed
            for filed in self.book.revisions
            if any(
                (each.key, each.old, each.new) == (change.key, change.old, change.new) for each in filed.event.changes
            )
        ]
        if not self.book.trust.signers:
            return (
                "needs-revision",
                f"{what}, and the base has no signers to approve that. "
                "Undo it, or land signers first with `parity signer add`.",
            )
        for filed in exact:
            if rejections := self.book.rejections(filed):
                return (
                    "rejected",
                    f"{what}, and {rejections[0].signer} rejected revision {filed.short}. "
                    "Undo it, or settle that review.",
                )
            if not self.book.approvals(filed):
                return (
                    "needs-approval",
                    f"{what}, and revision {filed.short} awaits a second signer: `parity review {filed.short}`.",
                )
        if exact:
            return (
                "needs-revision",
                f"{what}. Revision {exact[-1].short} approved that once, and an approval works once. "
                f"Make a new one: {revise}.",
            )
        finding = (
            " It changes IDs for the same pin and prompts, so the revision must name a diagnosed finding."
            * change.refresh
        )
        return (
            "needs-revision",
            f"{what} without an approved revision. Undo it, or run {revise} and have a second signer approve.{finding}",
        )


def describe(change: Change) -> str:
    kind, _, name = change.key.partition(":")
    verb = "added" if change.old is None else "removed" if change.new is None else "changed"
    if kind == "row" and verb == "removed":
        return f"the row {name} was removed"
    thing = _NAMES.get(kind, kind) + (f" {name}" if kind == "target" else f" of {name}" if name else "")
    return f"the {thing} {'were' if kind in ('prompts', 'signers', 'runtimes') else 'was'} {verb}"
