"""Which failures look as if they had one cause. That only saves work: it never makes a failure a known one."""

from collections.abc import Iterable
from dataclasses import dataclass

from parity.review.log.event_log import Finding
from parity.review.policy.symptoms import first_symptoms
from parity.schema.receipt import Receipt
from parity.schema.review import Symptom

FailureKind = frozenset[tuple[str, str]]


def failure_kind(symptoms: Iterable[Symptom]) -> FailureKind:
    """Return the errors among some symptoms, with their messages. It is empty if only the output was wrong.

    Which limits a wrong output breaks, and where, depends on the model, the dtype and the gate.
    """
    return frozenset((each.code, each.detail) for each in symptoms if each.detail is not None)


@dataclass(frozen=True, slots=True)
class Appearance:
    """What a failure is compared by."""

    row: str
    engine: str
    commit: str | None
    kind: FailureKind
    left_only_its_anchor: bool
    wrong_tokens: frozenset[Symptom]
    """The divergences from the oracle under the exact gate. One fault gives the same ones on all of a row's targets."""

    @classmethod
    def of(cls, receipt: Receipt, symptoms: list[Symptom]) -> "Appearance":
        anchored = receipt.judgement.against == "anchor"
        divergences = frozenset(each for each in symptoms if each.code == "divergence")
        commit = receipt.source.revision if receipt.source else None
        only_anchor = anchored and len(divergences) == len(symptoms)
        tokens = frozenset() if anchored else divergences
        return cls(receipt.row, receipt.engine, commit, failure_kind(symptoms), only_anchor, tokens)

    @classmethod
    def of_finding(cls, finding: Finding) -> "Appearance | None":
        """Return how a finding's first failure appears, or None if its receipt is missing."""
        receipt = finding.opening_receipt()
        return cls.of(receipt, first_symptoms(finding)) if receipt else None

    def resembles(self, other: "Appearance") -> bool:
        """Return whether both give the same wrong tokens, or else fail in one way with one engine at one commit."""
        if (self.kind, self.left_only_its_anchor) != (other.kind, other.left_only_its_anchor):
            return False
        if self.row == other.row and self.wrong_tokens and other.wrong_tokens:
            # A target may run only some of the row's cases.
            return self.wrong_tokens <= other.wrong_tokens or other.wrong_tokens <= self.wrong_tokens
        return self.left_only_its_anchor or (self.engine, self.commit) == (other.engine, other.commit)


def alike_groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Return the findings in groups whose members all resemble each other. A finding may be a group by itself."""
    by_appearance: dict[Appearance | None, list[Finding]] = {}
    for finding in findings:
        by_appearance.setdefault(Appearance.of_finding(finding), []).append(finding)
    groups: list[list[Appearance]] = []
    for new in sorted(filter(None, by_appearance), key=lambda each: -len(by_appearance[each])):
        if group := next((group for group in groups if _fits(new, group)), None):
            group.append(new)
        else:
            groups.append([new])
    found = [[finding for each in group for finding in by_appearance[each]] for group in groups]
    return found + [[finding] for finding in by_appearance.get(None, ())]


def _fits(new: Appearance, group: list[Appearance]) -> bool:
    """Only two failures of one row can differ by their tokens, so the first member speaks for the other rows."""
    return new.resembles(group[0]) and all(new.resembles(each) for each in group if each.row == new.row)
