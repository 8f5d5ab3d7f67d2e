"""The event log of a working tree, which can also sign new events."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.review.log.event_log import EventLog, Finding, routes
from parity.review.log.events import event_id, event_paths, spare_copies, write_event
from parity.review.log.source_history import SourceHistory, fork_point
from parity.review.trust import (
    Trust,
    advice_without_a_key,
    allows_self_review,
    has_one_person,
    sign,
    signers_before,
    signing_key,
)
from parity.store.host.console import note
from parity.store.records.keys import POLICY_KEY, SIGNERS_KEY, Key
from parity.store.records.review import Event, Revision, Signature, Signed, StoredEvent
from parity.store.workspace.items import digest_at
from parity.store.workspace.protected import signing_items, workspace_items
from parity.store.workspace.root import Workspace
from parity.store.workspace.signers import SIGNERS, Signer, read_policy, read_signers
from parity.store.workspace.tree import CommitTree, Tree

S = TypeVar("S", bound=Signed)


class WorkingEventLog(EventLog):
    """The events on disk, in HEAD and among the spare copies, so that deleting a finding does not close it."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        repository = workspace.repository
        commit = repository.commit("HEAD") if repository else None
        self.head = CommitTree(repository, commit) if repository and commit else None
        # An edit of the signers or the policy counts only once it is approved, unless it names the first signers.
        self._signing_tree: Tree = self.head if self.head and read_signers(self.head) else workspace
        signers, policy = frozenset(read_signers(self._signing_tree)), read_policy(self._signing_tree)
        cache = workspace.state / "verified"
        trust = Trust(signers, policy.self_review, cache=cache, sole_signer=has_one_person(signers))
        history = SourceHistory(repository) if repository else None
        trees: list[Tree] = [workspace, self.head] if self.head else [workspace]
        spare = spare_copies(workspace)
        missing = [path for path in event_paths(spare) if not any(tree.has(path) for tree in trees)]
        on_other_branches = _committed_among(workspace, missing)
        self._lost = set(missing) - on_other_branches
        super().__init__([*trees, spare] if self._lost else trees, trust, on_other_branches, history)
        trust = _with_former_signers(self)
        self.signers = read_signers(self._tree_in_force(SIGNERS_KEY, trust))
        """The signers who count now, with their retired keys."""
        trust = trust.including(self.signers)
        self.self_review = read_policy(self._tree_in_force(POLICY_KEY, trust)).self_review
        """Whether signers may now approve their own work."""
        self.trust = trust.including((), self_review=self.self_review)

    def restore_lost_findings(self) -> None:
        """Write the findings that have only their spare copies back to findings/."""
        for path in sorted(self._lost):
            stored = self.events[event_id(path)]
            receipt = self.receipt(stored.folder, stored.content["receipt"])
            write_event(self.workspace, stored, [receipt] if receipt else [])
            note(f"restored findings/{stored.folder}/, which had been deleted or never saved")
        self._lost = set()

    def _tree_in_force(self, key: Key, trust: Trust) -> Tree:
        """Return the tree whose signers, or whose policy, count now: the working tree only if its edit is approved."""
        if self._signing_tree is self.workspace:
            return self.workspace
        log = self.with_trust(trust)
        old, new = (digest_at(signing_items(tree), key) for tree in (self._signing_tree, self.workspace))
        is_approved = old != new and routes(log, key, old, new, log.approved_in(self._signing_tree))
        return self.workspace if is_approved else self._signing_tree

    @cached_property
    def fork(self) -> str | None:
        """The commit at which this branch left the trunk."""
        repository = self.workspace.repository
        return fork_point(repository, self.head.commit) if repository and self.head else None

    @cached_property
    def trunk(self) -> CommitTree | None:
        """The tree at which this branch left the trunk, or HEAD's tree if that is unknown."""
        repository = self.workspace.repository
        return CommitTree(repository, self.fork) if repository and self.fork else self.head

    def trunks(self) -> Sequence[Tree]:
        return [self.trunk] if self.trunk else []

    def digest(self, key: Key) -> str | None:
        """Return the digest of a protected value in the working tree."""
        if row := key.row:
            return digest_at(self.items(row), key)
        repository = self.workspace.repository
        return digest_at(workspace_items(self.workspace, repository.prefix if repository else ""), key)

    def approved_in(self, tree: Tree) -> set[str]:
        """Return the IDs of the revisions that were already approved in a commit."""
        return {each.id for each in self.revisions if any(tree.has(approval.path) for approval in self.approvals(each))}

    def finding(self, name: str) -> Finding:
        if name not in self.findings:
            raise unknown("finding", name, self.findings)
        return self.findings[name]

    def event(self, prefix: str) -> StoredEvent[Event] | None:
        """Return the event whose ID starts with `prefix`, which needs at least four characters."""
        found = [stored for name, stored in self.events.items() if len(prefix) >= 4 and name.startswith(prefix)]
        if len(found) > 1:
            raise BadInput(f"{len(found)} events start with {prefix}. Give more of the ID.")
        return found[0] if found else None

    def need_signers(self) -> None:
        if not self.signers:
            raise BadInput(f"nobody can sign, as {SIGNERS} lists no keys. Run `parity signer add WHO PUBLIC_KEY_FILE`.")

    def sign(self, folder: str, event: S, key: Path | None, about: object = None) -> StoredEvent[S]:
        """Return an event with its signature, without writing it.

        `about` is the revision that is being signed or reviewed. If it changes the signers, the former ones may sign.
        """
        signers = self._who_may_sign(about)
        if not signers:
            self.need_signers()
        if not (key or (self.workspace.repository and self.workspace.repository.ask("config", "user.signingkey"))):
            own_key = "Pass --key KEY, or set git's user.signingkey to an SSH key."
            raise BadInput(f"no key to sign with. {own_key} {advice_without_a_key(signers)}")
        self.restore_lost_findings()
        signature = sign(self.workspace, key, StoredEvent.of(folder, event).message)
        signer = self._owner_of(signing_key(signature), signers)
        return StoredEvent.of(folder, replace(event, signature=Signature(signer.name, signature)))

    def _who_may_sign(self, about: object) -> list[Signer]:
        if not isinstance(about, Revision):
            return self.signers
        current = read_signers(self.workspace) if about.recovery else self.signers
        return [*current, *(signer for change in about.changes for signer in signers_before(change))]

    def _owner_of(self, key: str, signers: list[Signer]) -> Signer:
        listed = [signer for signer in signers if signer.key == key]
        if active := [signer for signer in listed if signer.active]:
            return active[0]
        if listed:
            raise BadInput(f"this key of {listed[0].name} is retired in {SIGNERS}. Sign with a current one.")
        if any(signer.key == key for signer in read_signers(self.workspace)):
            raise BadInput(f"this key was added to {SIGNERS} without review. Cover that with `parity revise` first.")
        raise BadInput(f"this key is not in {SIGNERS}. {advice_without_a_key(signers)}")


def _committed_among(workspace: Workspace, paths: list[str]) -> set[str]:
    repository = workspace.repository
    if not (repository and paths):
        return set()
    committed = repository.ever_committed("--branches", [repository.prefix + path for path in paths])
    return {path.removeprefix(repository.prefix) for path in committed}


def _with_former_signers(log: EventLog) -> Trust:
    """Return the log's trust, widened to the signers and the policy from before each approved change of them.

    That keeps old signatures valid after a key is removed.
    """
    changes = [(revision, change) for revision in log.revisions for change in revision.event.changes]
    of_signing = [(revision, change) for revision, change in changes if change.key in (SIGNERS_KEY, POLICY_KEY)]
    for _ in of_signing:  # each round may add the signers who approved a still earlier change
        for revision, change in of_signing:
            is_approved = any(each.event.decision == "approve" for each in log.reviews(revision))
            if is_approved or (revision.event.recovery and not log.trust.why_untrusted(revision)):
                had_self_review = change.key == POLICY_KEY and allows_self_review(change.before)
                log = log.with_trust(log.trust.including(signers_before(change), self_review=had_self_review))
    return log.trust
