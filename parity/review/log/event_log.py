"""Every event, and what the signatures on them amount to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

from parity.errors import BadInput
from parity.ledger.receipts import StoredReceipt, unseal
from parity.review.history import SourceHistory
from parity.review.log.events import REVISIONS, StoredEvent, event_paths, read_event, receipt_path
from parity.review.signing.trust import Trust
from parity.schema.receipt import Receipt
from parity.schema.review import Diagnosis, Event, Failure, Reproduction, Review, Revision, Signed
from parity.workspace.items import Items, split_key
from parity.workspace.protected import row_items
from parity.workspace.tree import CommitTree, Tree

E = TypeVar("E", bound=Event)


@dataclass(frozen=True)
class Finding:
    id: str
    failures: list[Failure]
    """Those that opened it come first. There are several when branches met the same failure."""
    opening_receipt: Callable[[], Receipt | None] = field(compare=False)
    """Reads the receipt of the first failure."""

    @property
    def first(self) -> Failure:
        return self.failures[0]

    @property
    def row(self) -> str:
        return self.first.row

    @property
    def target(self) -> str:
        return self.first.target

    @property
    def openings(self) -> list[Failure]:
        return [failure for failure in self.failures if not failure.joins] or self.failures


class EventLog:
    """The events of several trees together. The first holds today's protected values, and the rest are its base."""

    def __init__(
        self, trees: Sequence[Tree], trust: Trust, skip: Iterable[str] = (), history: SourceHistory | None = None
    ) -> None:
        """`skip` names damaged files of the working tree, so that a commit's copy of each is read instead."""
        self.trees, self.trust, self.history = trees, trust, history
        self.events: dict[str, StoredEvent[Event]] = {}
        self._folders: dict[str, list[StoredEvent[Event]]] = defaultdict(list)
        self._reviews: dict[str, list[StoredEvent[Review]]] = defaultdict(list)
        self._items: dict[str, Items] = {}
        self._receipts: dict[str, StoredReceipt] = {}
        seen: set[str] = set()
        for tree in trees:
            paths = set(event_paths(tree)) - seen
            if isinstance(tree, CommitTree):
                tree.prefetch(paths)
            else:
                paths -= set(skip)
            seen |= paths
            for path in sorted(paths):
                self._add(read_event(tree, path))

    def without(self, unwanted: Callable[[StoredEvent[Event]], bool]) -> "EventLog":
        """The same book, had some events never been written."""
        book = EventLog([], self.trust, history=self.history)
        book.trees = self.trees
        for filed in self.events.values():
            if not unwanted(filed):
                book._add(filed)
        return book

    def _add(self, filed: StoredEvent[Any]) -> None:
        self.events[filed.id] = filed
        self._folders[filed.folder].append(filed)
        if isinstance(filed.event, Review):
            self._reviews[filed.event.subject].append(filed)

    def of(self, folder: str, kind: type[E]) -> list[StoredEvent[E]]:
        found: list[StoredEvent[Any]] = [
            filed for filed in self._folders.get(folder, ()) if isinstance(filed.event, kind)
        ]
        return sorted(found, key=lambda filed: (filed.event.created, filed.id))

    @cached_property
    def findings(self) -> dict[str, Finding]:
        found = {}
        for folder in sorted(self._folders):
            if failures := [filed.event for filed in self.of(folder, Failure)]:
                failures.sort(key=lambda failure: failure.joins)
                found[folder] = Finding(folder, failures, partial(self._receipt_of, failures[0]))
        return found

    def _receipt_of(self, failure: Failure) -> Receipt | None:
        sealed = self.receipt(failure.finding, failure.receipt)
        return sealed.receipt if sealed else None

    def findings_of(self, row: str) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.row == row]

    @cached_property
    def revisions(self) -> list[StoredEvent[Revision]]:
        return self.of(REVISIONS, Revision)

    def diagnoses(self, finding: Finding) -> list[StoredEvent[Diagnosis]]:
        """The validly signed ones that no later one replaces."""
        signed = [filed for filed in self.of(finding.id, Diagnosis) if not self.trust.flaw(filed)]
        replaced = {name for filed in signed for name in filed.event.follows}
        return [filed for filed in signed if filed.id not in replaced]

    def reviews(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        """Each signer's standing reviews. Anybody may reject, which is how an author withdraws."""
        signed = (review for review in self._reviews.get(subject.id, ()) if not self.trust.flaw(review))
        valid = [each for each in signed if each.event.decision == "reject" or self.trust.may_review(each, subject)]
        replaced = {(name, review.signer) for review in valid for name in review.event.follows}
        return [review for review in valid if (review.id, review.signer) not in replaced]

    def rejections(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        return [review for review in self.reviews(subject) if review.event.decision == "reject"]

    def approvals(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        """None while a rejection stands."""
        return [] if self.trust.flaw(subject) or self.rejections(subject) else self.reviews(subject)

    def approved_revisions(self, keys: Iterable[str]) -> list[StoredEvent[Revision]]:
        wanted = set(keys)
        touching = (filed for filed in self.revisions if any(change.key in wanted for change in filed.event.changes))
        return [filed for filed in touching if self.approvals(filed)]

    def items(self, row: str) -> Items:
        if row not in self._items:
            self._items[row] = row_items(self.trees[0], row)
        return self._items[row]

    def trunks(self) -> Sequence[Tree]:
        """The trees whose protected values have already passed the guard."""
        return self.trees[1:]

    def trunk_values(self, key: str) -> set[str | None]:
        found = (row_items(tree, split_key(key)[1]).get(key) for tree in self.trunks())
        return {item.digest if item else None for item in found}

    def receipts_of(self, finding: Finding) -> list[StoredReceipt]:
        """Those of its failures and reproductions."""
        names = [failure.receipt for failure in finding.failures]
        names += [filed.event.receipt for filed in self.of(finding.id, Reproduction)]
        return [sealed for name in dict.fromkeys(names) if (sealed := self.receipt(finding.id, name))]

    def hold(self, folder: str, sealed: StoredReceipt) -> None:
        """Count a receipt that is about to be written."""
        self._receipts[receipt_path(folder, sealed.id)] = sealed

    def receipt(self, folder: str, name: str) -> StoredReceipt | None:
        path = receipt_path(folder, name)
        if path not in self._receipts:
            if (tree := next((tree for tree in self.trees if tree.has(path)), None)) is None:
                return None
            try:
                self._receipts[path] = unseal(tree.read(path), path)
            except BadInput:
                return None
        return self._receipts[path]
