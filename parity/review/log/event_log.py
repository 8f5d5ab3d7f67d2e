"""The event log: all findings, diagnoses, revisions and reviews, and which of them are validly approved."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple, Self, TypeVar

from parity.errors import BadInput
from parity.review.log.events import REVISIONS, event_paths, read_event, receipt_path
from parity.review.log.source_history import SourceHistory
from parity.review.trust import Trust
from parity.store.ledger.receipts import StoredReceipt, parse_stored
from parity.store.records.keys import Key
from parity.store.records.receipt import Receipt
from parity.store.records.review import (
    Change,
    Diagnosis,
    Event,
    Failure,
    Reproduction,
    Review,
    Revision,
    Signed,
    StoredEvent,
)
from parity.store.workspace.items import Items
from parity.store.workspace.protected import row_items
from parity.store.workspace.tree import CommitTree, Tree

E = TypeVar("E", bound=Event)


def _age(stored: StoredEvent[Event]) -> tuple[str, str]:
    return stored.event.created, stored.id


@dataclass(frozen=True)
class Finding:
    """One way in which a target fails, with every failure that was recorded for it."""

    id: str
    failures: list[Failure]
    """The failures that opened the finding come first. There are several when branches met the same failure."""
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
    def target_key(self) -> Key:
        return Key.of("target", self.row, self.target)

    @property
    def pin_key(self) -> Key:
        return Key.of("pin", self.row)

    @property
    def openings(self) -> list[Failure]:
        """The failures that opened the finding, without those that joined it later."""
        return [failure for failure in self.failures if not failure.joins] or self.failures

    @property
    def has_oracle(self) -> bool:
        """Whether the run was held to an oracle, which can be explained and proposed anew. A kernel's is not."""
        return Key.of("oracle", self.row) in self.first.inputs

    @property
    def left_only_its_anchor(self) -> bool:
        """Whether the run broke no limit, and failed only because its IDs differ from its anchor's."""
        return self.first.anchored and {symptom.code for symptom in self.first.symptoms} == {"divergence"}

    def holds(self, receipt: str) -> bool:
        """Return whether the run with this receipt ID is one of the finding's failures."""
        return any(receipt in (failure.receipt, failure.whole_receipt) for failure in self.failures)


class EventLog:
    """The events of several trees together. The first tree has today's protected values; the rest are its base."""

    def __init__(
        self, trees: Sequence[Tree], trust: Trust, skip: Iterable[str] = (), history: SourceHistory | None = None
    ) -> None:
        """`skip` names damaged files of the working tree, so that a commit's copy of each is read instead."""
        self.trees, self.trust, self.history = trees, trust, history
        self.assumed: str | None = None
        self.events: dict[str, StoredEvent[Event]] = {}
        self._folders: dict[str, list[StoredEvent[Event]]] = defaultdict(list)
        self._reviews: dict[str, list[StoredEvent[Review]]] = defaultdict(list)
        self._diagnoses: dict[str, list[StoredEvent[Diagnosis]]] = defaultdict(list)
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

    def with_trust(self, trust: Trust) -> Self:
        """Return a view of the same events that judges their signatures by another trust."""
        view = copy(self)
        view.trust = trust
        return view

    def assuming_approved(self, diagnosis: str | None) -> Self:
        """Return a view in which a diagnosis's cause counts as approved, to tell a reviewer what would follow."""
        view = copy(self)
        view.assumed = diagnosis
        return view

    def without(self, unwanted: Callable[[StoredEvent[Event]], bool]) -> "EventLog":
        """Return the log as it would be if the unwanted events had never been written."""
        log = EventLog([], self.trust, history=self.history)
        log.trees = self.trees
        for stored in self.events.values():
            if not unwanted(stored):
                log._add(stored)
        return log

    def _add(self, stored: StoredEvent[Any]) -> None:
        self.events[stored.id] = stored
        self._folders[stored.folder].append(stored)
        if isinstance(stored.event, Review):
            self._reviews[stored.event.subject].append(stored)
        for finding in stored.event.findings if isinstance(stored.event, Diagnosis) else ():
            self._diagnoses[finding].append(stored)

    def of(self, folder: str, kind: type[E]) -> list[StoredEvent[E]]:
        """Return the events of one type in a folder of findings/, oldest first."""
        found: list[StoredEvent[Any]] = [
            stored for stored in self._folders.get(folder, ()) if isinstance(stored.event, kind)
        ]
        return sorted(found, key=_age)

    @cached_property
    def findings(self) -> dict[str, Finding]:
        found = {}
        for folder in sorted(self._folders):
            if failures := [stored.event for stored in self.of(folder, Failure)]:
                failures.sort(key=lambda failure: failure.joins)
                found[folder] = Finding(folder, failures, partial(self._receipt_of, failures[0]))
        return found

    def _receipt_of(self, failure: Failure) -> Receipt | None:
        stored = self.receipt(failure.finding, failure.receipt)
        return stored.receipt if stored else None

    def findings_of(self, row: str) -> list[Finding]:
        return [finding for finding in self.findings.values() if finding.row == row]

    @cached_property
    def revisions(self) -> list[StoredEvent[Revision]]:
        return self.of(REVISIONS, Revision)

    def all_diagnoses(self, finding: str) -> list[StoredEvent[Diagnosis]]:
        """Return every diagnosis that names a finding, oldest first, whichever finding's folder holds it."""
        return sorted(self._diagnoses.get(finding, ()), key=_age)

    def all_reviews(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        """Return every review of a diagnosis or revision, even those that do not count."""
        return self._reviews.get(subject.id, [])

    def diagnoses(self, finding: Finding) -> list[StoredEvent[Diagnosis]]:
        """Return a finding's validly signed diagnoses that no later one replaces."""
        signed = [stored for stored in self.all_diagnoses(finding.id) if not self.trust.why_untrusted(stored)]
        replaced = {name for stored in signed for name in stored.event.follows}
        return [stored for stored in signed if stored.id not in replaced]

    def reviews(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        """Return each signer's latest valid reviews. Any signer may reject, so authors can withdraw their work."""
        signed = (review for review in self._reviews.get(subject.id, ()) if not self.trust.why_untrusted(review))
        valid = [each for each in signed if each.event.decision == "reject" or self.trust.may_review(each, subject)]
        replaced = {(name, review.signer) for review in valid for name in review.event.follows}
        return [review for review in valid if (review.id, review.signer) not in replaced]

    def rejections(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        return [review for review in self.reviews(subject) if review.event.decision == "reject"]

    def approvals(self, subject: StoredEvent[Signed]) -> list[StoredEvent[Review]]:
        """Return the valid approvals of a diagnosis or revision. There are none while anybody rejects it."""
        return [] if self.trust.why_untrusted(subject) or self.rejections(subject) else self.reviews(subject)

    def approved_revisions(self, keys: Iterable[str]) -> list[StoredEvent[Revision]]:
        """Return the approved revisions that change any of these keys."""
        wanted = set(keys)
        touching = (stored for stored in self.revisions if any(change.key in wanted for change in stored.event.changes))
        return [stored for stored in touching if self.approvals(stored)]

    def items(self, row: str) -> Items:
        """Return a row's protected values as they are today."""
        if row not in self._items:
            self._items[row] = row_items(self.trees[0], row)
        return self._items[row]

    def trunks(self) -> Sequence[Tree]:
        """Return the trees whose protected values have already passed the guard."""
        return self.trees[1:]

    def trunk_values(self, key: Key) -> set[str | None]:
        """Return the digests that a value has in those trees. None stands for a tree that lacks it."""
        found = (row_items(tree, key.row).get(key) for tree in self.trunks())
        return {item.digest if item else None for item in found}

    def receipts_of(self, finding: Finding) -> list[StoredReceipt]:
        """Return the receipts of a finding's failures and reproductions."""
        names = [failure.receipt for failure in finding.failures]
        names += [stored.event.receipt for stored in self.of(finding.id, Reproduction)]
        return [stored_receipt for name in dict.fromkeys(names) if (stored_receipt := self.receipt(finding.id, name))]

    def evidence(self, diagnosis: Diagnosis, name: str) -> StoredReceipt | None:
        """Return a receipt that a diagnosis cites, from the folder of any of its findings."""
        return next(filter(None, (self.receipt(finding, name) for finding in diagnosis.findings)), None)

    def add_receipt(self, folder: str, stored: StoredReceipt) -> None:
        """Make a receipt readable through the log before it is written."""
        self._receipts[receipt_path(folder, stored.id)] = stored

    def receipt(self, folder: str, name: str) -> StoredReceipt | None:
        """Return a receipt that is stored beside a folder's events, or None if it is missing or damaged."""
        path = receipt_path(folder, name)
        if path not in self._receipts:
            if (tree := next((tree for tree in self.trees if tree.has(path)), None)) is None:
                return None
            try:
                self._receipts[path] = parse_stored(tree.read(path), path)
            except BadInput:
                return None
        return self._receipts[path]


class ApprovedChange(NamedTuple):
    revision: StoredEvent[Revision]
    change: Change


Route = list[ApprovedChange]
"""Approved changes of one value, each of which starts from the value that the one before led to."""


def approved_changes(log: EventLog, key: Key) -> list[ApprovedChange]:
    """Return every approved change of one value."""
    return [
        ApprovedChange(revision, change)
        for revision in log.approved_revisions([key])
        for change in revision.event.changes
        if change.key == key
    ]


def routes(log: EventLog, key: Key, old: str | None, new: str | None, used: Collection[str]) -> list[Route]:
    """Return the chains of approved revisions that lead from `old` to `new`.

    An approval works once, so a chain holds none of the `used` revisions, and never ends in a revision that a later one
    follows.
    """
    links = [link for link in approved_changes(log, key) if link.revision.id not in used]
    followed = {name for link in links for name in link.revision.event.follows}
    reached = {link.revision.id: [link] for link in links if link.change.old == old}
    for _ in links:  # no route is longer than all the links together
        for link in links:
            before = next((route for route in reached.values() if route[-1].change.new == link.change.old), None)
            if before and link.revision.id not in reached:
                reached[link.revision.id] = [*before, link]
    return [route for name, route in reached.items() if name not in followed and route[-1].change.new == new]


def reachable(starts: Iterable[str | None], links: Collection[ApprovedChange]) -> set[str | None]:
    """Return the digests that any number of these changes lead to from `starts`."""
    values = set(starts)
    for _ in links:
        values |= {link.change.new for link in links if link.change.old in values}
    return values
