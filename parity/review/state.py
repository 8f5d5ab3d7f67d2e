"""A finding's state. It is derived from the events every time, and never stored."""

from dataclasses import dataclass
from typing import Literal

from parity.review.book import Book, Finding
from parity.review.events import Filed
from parity.review.permits import is_void, refusal, standing_approvals
from parity.review.trust import same_person
from parity.schema.receipt import Receipt
from parity.schema.review import Closing, Diagnosis, Review, Revision, Signed
from parity.workspace.items import bears_on

Stage = Literal["open", "rejected", "diagnosed", "reviewed", "fixed", "superseded", "retired"]


@dataclass(frozen=True)
class State:
    finding: Finding
    stage: Stage
    diagnosis: Filed[Diagnosis] | None = None
    self_reviewed: bool = False

    @property
    def is_open(self) -> bool:
        return self.stage not in ("fixed", "superseded", "retired")


def state_of(book: Book, finding: Finding) -> State:
    approvals = standing_approvals(book, finding)
    for closing in book.of(finding.id, Closing):
        if not closing_flaw(book, closing):
            diagnosis = next(each for each, approval in approvals if approval.id == closing.event.approval)
            return State(finding, "fixed", diagnosis, _self_reviewed(book, diagnosis))
    for revision in book.revisions:
        if finding.id in revision.event.resolves and _resolves(book, revision, finding):
            return State(finding, revision.event.resolves[finding.id], None, _self_reviewed(book, revision))
    if approvals:
        return State(finding, "reviewed", approvals[-1][0], _self_reviewed(book, approvals[-1][0]))
    diagnoses = [each for each in book.diagnoses(finding) if not is_void(book, finding, each)]
    if waiting := [each for each in diagnoses if not book.rejections(each)]:
        return State(finding, "diagnosed", waiting[-1])
    return State(finding, "rejected", diagnoses[-1]) if diagnoses else State(finding, "open")


def open_findings(book: Book, row: str, target: str | None = None) -> list[State]:
    own = (each for each in book.findings.values() if each.row == row and target in (None, each.target))
    return [state for finding in own if (state := state_of(book, finding)).is_open]


def _self_reviewed(book: Book, subject: Filed[Signed]) -> bool:
    return all(same_person(approval, subject) for approval in book.approvals(subject))


def _resolves(book: Book, revision: Filed[Revision], finding: Finding) -> bool:
    """It holds only while the change does: a target or pin that comes back brings its finding back."""
    changes = [each for each in revision.event.changes if bears_on(each.key, finding.row, finding.target)]
    if not book.approvals(revision) or any(refusal(book, revision.event, each) for each in changes):
        return False
    now = book.items(finding.row)
    if revision.event.resolves[finding.id] == "retired":
        return bool(changes) and f"target:{finding.row}/{finding.target}" not in now
    return any((now[each.key].digest if each.key in now else None) != each.old for each in changes)


def closing_flaw(book: Book, closing: Filed[Closing]) -> str | None:
    """Why a closing does not count."""
    if (finding := book.findings.get(closing.folder)) is None:
        return "there is no such finding"
    pair = next((each for each in standing_approvals(book, finding) if each[1].id == closing.event.approval), None)
    if pair is None:
        return "it names no standing approval of a diagnosis"
    if (sealed := book.receipt(finding.id, closing.event.receipt)) is None:
        return "its receipt is missing or damaged"
    return why_not_fixed(book, finding, *pair, sealed.receipt)


def why_not_fixed(
    book: Book, finding: Finding, diagnosis: Filed[Diagnosis], approval: Filed[Review], receipt: Receipt
) -> str | None:
    cause = diagnosis.event.cause
    if (receipt.row, receipt.target, receipt.verdict) != (finding.row, finding.target, "pass"):
        return "the receipt is no pass of the finding's target"
    if receipt.partial:
        return "only some of the cases ran"
    if approval.id not in receipt.approvals:
        return "the run came before the approval"
    if finding.first.anchored and cause != "environment" and receipt.identity.platform != finding.first.platform:
        return f"it failed against the anchor for {finding.first.platform}, and must pass there"
    if edited := unapproved_inputs(book, finding, receipt.inputs, receipt.identity.platform):
        return f"the run used an edit of {edited[0]} that no approved revision of this finding allows"
    if cause == "product" and receipt.build in {failure.build for failure in finding.failures}:
        return "the cause is product, but the executable, source tree, dump and runtime are those that failed"
    return None


def unapproved_inputs(book: Book, finding: Finding, inputs: dict[str, str], platform: str) -> list[str]:
    """The keys whose values are neither those of the failure nor reached from them by revisions that it allows."""
    failures = finding.openings
    earlier = {name for failure in failures for name in failure.follows}
    found = []
    for key in sorted({*inputs, *(key for failure in failures for key in failure.inputs)}):
        if key.startswith("anchor:") and not (key.endswith(f"/{platform}") and platform == finding.first.platform):
            continue
        values = {each.inputs.get(key) for each in failures}
        values |= {each.committed[key] for each in failures if key in each.committed}
        steps = [
            change
            for revision in book.approved_revisions([key])
            for change in revision.event.changes
            if change.key == key and revision.id not in earlier and not refusal(book, revision.event, change)
        ]
        for _ in steps:
            values |= {step.new for step in steps if step.old in values}
        if inputs.get(key) not in values:
            found.append(key)
    return found
