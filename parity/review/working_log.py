"""The book as it stands in a working tree, and signing new events into it."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.review.chains import routes
from parity.review.changes import digest_at
from parity.review.history import SourceHistory
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import StoredEvent
from parity.review.signing.signatures import sign, signing_key
from parity.review.signing.trust import Trust, signers_before
from parity.review.trunk import fork_point
from parity.schema.review import Change, Event, Revision, Signature, Signed
from parity.workspace.items import split_key
from parity.workspace.protected import signing_items, workspace_items
from parity.workspace.root import Workspace
from parity.workspace.signers import SIGNERS, Signer, read_policy, read_signers
from parity.workspace.tree import CommitTree, Tree

S = TypeVar("S", bound=Signed)


class WorkingEventLog(EventLog):
    """It also holds the events of HEAD, so that deleting a committed finding turns nothing green."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        repository = workspace.repository
        commit = repository.commit("HEAD") if repository else None
        self.head = CommitTree(repository, commit) if repository and commit else None
        # An edit of the signers or the policy counts only once it is approved, unless it names the first signers.
        self._rules: Tree = self.head if self.head and read_signers(self.head) else workspace
        trust = Trust(
            read_signers(self._rules), read_policy(self._rules).self_review, cache=workspace.state / "verified"
        )
        history = SourceHistory(repository) if repository else None
        super().__init__([workspace, self.head] if self.head else [workspace], trust, history=history)
        self._trust_history()
        trust.signers += self.signers
        trust.self_review |= self.self_review

    def _trust_history(self) -> None:
        """What was signed under earlier rules stays valid, if today's signers vouch for the change of rules."""
        changes = [(revision, change) for revision in self.revisions for change in revision.event.changes]
        of_rules = [(revision, change) for revision, change in changes if change.key in ("signers", "policy")]
        for _ in of_rules:  # each round may trust those who vouched for a still earlier change
            for revision, change in of_rules:
                vouched = any(each.event.decision == "approve" for each in self.reviews(revision))
                if vouched or (revision.event.recovery and not self.trust.flaw(revision)):
                    self._trust_rules_before(change)

    def _trust_rules_before(self, change: Change) -> None:
        self.trust.signers += [each for each in signers_before(change) if each not in self.trust.signers]
        if change.key == "policy" and change.before is not None:
            self.trust.self_review = True

    def _in_force(self, key: str) -> Tree:
        """The tree whose signers, or whose policy, count now."""
        if self._rules is self.workspace:
            return self.workspace
        old, new = (digest_at(signing_items(tree), key) for tree in (self._rules, self.workspace))
        approved = old != new and routes(self, key, old, new, self.spent(self._rules))
        return self.workspace if approved else self._rules

    @cached_property
    def fork(self) -> str | None:
        """The commit at which this branch left the trunk."""
        repository = self.workspace.repository
        return fork_point(repository, self.head.commit) if repository and self.head else None

    @cached_property
    def trunk(self) -> CommitTree | None:
        """The tree at the fork. HEAD stands in where there is none."""
        repository = self.workspace.repository
        return CommitTree(repository, self.fork) if repository and self.fork else self.head

    def trunks(self) -> Sequence[Tree]:
        return [self.trunk] if self.trunk else []

    def digest(self, key: str) -> str | None:
        """Of a protected value in the working tree."""
        if row := split_key(key)[1]:
            return digest_at(self.items(row), key)
        repository = self.workspace.repository
        return digest_at(workspace_items(self.workspace, repository.prefix if repository else ""), key)

    def spent(self, tree: Tree) -> set[str]:
        """The revisions that were already approved in a commit."""
        return {each.id for each in self.revisions if any(tree.has(approval.path) for approval in self.approvals(each))}

    @cached_property
    def signers(self) -> list[Signer]:
        return read_signers(self._in_force("signers"))

    @cached_property
    def self_review(self) -> bool:
        return read_policy(self._in_force("policy")).self_review

    def finding(self, name: str) -> Finding:
        if name not in self.findings:
            raise unknown("finding", name, self.findings)
        return self.findings[name]

    def event(self, prefix: str) -> StoredEvent[Event] | None:
        found = [filed for name, filed in self.events.items() if len(prefix) >= 4 and name.startswith(prefix)]
        if len(found) > 1:
            raise BadInput(f"{len(found)} events start with {prefix}. Give more of the ID.")
        return found[0] if found else None

    def need_signers(self) -> None:
        if not self.signers:
            raise BadInput(f"nobody can sign, as {SIGNERS} lists no keys. Run `parity signer add WHO PUBLIC_KEY_FILE`.")

    def sign(self, folder: str, event: S, key: Path | None, about: object = None) -> StoredEvent[S]:
        """`about` is the revision being signed or reviewed: those who could sign before it may sign it."""
        signers = self._who_may_sign(about)
        if not signers:
            self.need_signers()
        signature = sign(self.workspace, key, StoredEvent.of(folder, event).message)
        signer = self._owner_of(signing_key(signature), signers)
        self.trust.signers.append(signer)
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
        raise BadInput(f"this key is not in {SIGNERS}. A signer can add it with `parity signer add`.")
