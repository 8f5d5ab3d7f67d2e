"""The book as it stands in a working tree, and signing new events into it."""

from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from parity.errors import BadInput, unknown
from parity.review.book import Book, Finding
from parity.review.chains import chain
from parity.review.events import Filed
from parity.review.signatures import sign, signing_key
from parity.review.trust import Trust, signers_before
from parity.schema.review import Event, Revision, Signature, Signed
from parity.workspace.protected import signing_items
from parity.workspace.root import Workspace
from parity.workspace.signers import SIGNERS, Signer, read_policy, read_signers
from parity.workspace.tree import CommitTree, Tree

S = TypeVar("S", bound=Signed)


class Desk(Book):
    """It also holds the events of HEAD, so that deleting a committed finding turns nothing green."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        commit = workspace.repository and workspace.repository.commit("HEAD")
        self.head = CommitTree(workspace.repository, commit) if workspace.repository and commit else None
        # An edit of the signers or the policy counts only once it is approved, unless it names the first signers.
        self._rules: Tree = self.head if self.head and read_signers(self.head) else workspace
        trust = Trust(
            read_signers(self._rules), read_policy(self._rules).self_review, cache=workspace.state / "verified"
        )
        super().__init__([workspace, self.head] if self.head else [workspace], trust)
        self._trust_history()
        trust.signers += self.signers
        trust.self_review |= self.self_review

    def _trust_history(self) -> None:
        """What was signed under earlier rules stays valid, if today's signers vouch for the change of rules."""
        changes = [
            (filed, each)
            for filed in self.revisions
            for each in filed.event.changes
            if each.key in ("signers", "policy")
        ]
        for _ in changes:
            for filed, change in changes:
                vouched = any(each.event.decision == "approve" for each in self.reviews(filed))
                if vouched or (filed.event.recovery and not self.trust.flaw(filed)):
                    self.trust.signers += [each for each in signers_before(change) if each not in self.trust.signers]
                    self.trust.self_review |= change.key == "policy" and change.before is not None

    def _in_force(self, key: str) -> Tree:
        if self._rules is self.workspace:
            return self.workspace
        old, new = (getattr(signing_items(tree).get(key), "digest", None) for tree in (self._rules, self.workspace))
        return self.workspace if old != new and chain(self, key, old, new, self.spent(self._rules)) else self._rules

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

    def event(self, prefix: str) -> Filed[Event] | None:
        found = [filed for name, filed in self.events.items() if len(prefix) >= 4 and name.startswith(prefix)]
        if len(found) > 1:
            raise BadInput(f"{len(found)} events start with {prefix}. Give more of the ID.")
        return found[0] if found else None

    def need_signers(self) -> None:
        if not self.signers:
            raise BadInput(f"nobody can sign, as {SIGNERS} lists no keys. Run `parity signer add WHO PUBLIC_KEY_FILE`.")

    def sign(self, folder: str, event: S, key: Path | None, about: Any = None) -> Filed[S]:
        """`about` is the revision being signed or reviewed: those who could sign before it may sign it."""
        signers = self.signers
        if isinstance(about, Revision):
            signers = read_signers(self.workspace) if about.recovery else signers
            signers = [*signers, *(each for change in about.changes for each in signers_before(change))]
        if not signers:
            self.need_signers()
        signature = sign(self.workspace, key, Filed.of(folder, event).message)
        own = [each for each in signers if each.key == signing_key(signature)]
        if not (signer := next((each for each in own if each.active), None)):
            if own:
                raise BadInput(f"this key of {own[0].name} is retired in {SIGNERS}. Sign with a current one.")
            if any(each.key == signing_key(signature) for each in read_signers(self.workspace)):
                raise BadInput(
                    f"this key was added to {SIGNERS} without review. Cover that with `parity revise` first."
                )
            raise BadInput(f"this key is not in {SIGNERS}. A signer can add it with `parity signer add`.")
        self.trust.signers.append(signer)
        return Filed.of(folder, replace(event, signature=Signature(signer.name, signature)))
