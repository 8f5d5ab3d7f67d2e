"""When a pass closes a finding as fixed."""

from parity.review.chains import approved_links, reachable
from parity.review.fixes import has_its_fix
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import StoredEvent
from parity.review.permits import Approval, refusal, standing_approvals
from parity.schema.receipt import Receipt
from parity.schema.review import Closing, Diagnosis, Event, Failure, Review


def closing_flaw(book: EventLog, closing: StoredEvent[Closing], *, is_new: bool = False) -> str | None:
    """Why a closing does not count."""
    if (finding := book.findings.get(closing.folder)) is None:
        return "there is no such finding"
    if (approval := approval_of(book, finding, closing)) is None:
        return "it names no standing approval of a diagnosis"
    if (sealed := book.receipt(finding.id, closing.event.receipt)) is None:
        return "its receipt is missing or damaged"
    return why_not_fixed(book, finding, approval, sealed.receipt, is_new=is_new)


def approval_of(book: EventLog, finding: Finding, closing: StoredEvent[Closing]) -> Approval | None:
    return next((each for each in standing_approvals(book, finding) if each.review.id == closing.event.approval), None)


def sound_closings(book: EventLog, finding: Finding) -> list[StoredEvent[Closing]]:
    closings = book.of(finding.id, Closing)
    return [closing for closing in closings if not closing_flaw(book, closing) and has_its_fix(book, closing)]


def was_overtaken(book: EventLog, closing: StoredEvent[Closing]) -> bool:
    """Whether it would count but for a rejection, a new diagnosis or a new failure, as when two branches meet.

    Such a closing leaves its finding open, and is no reason to block a branch that may not delete it.
    """
    approval = book.events.get(closing.event.approval)
    if approval is None or not isinstance(approval.event, Review):
        return False
    diagnosis = approval.event.subject

    def overtakes(filed: StoredEvent[Event]) -> bool:
        event = filed.event
        if isinstance(event, Review):
            return event.decision == "reject"
        if isinstance(event, Diagnosis):
            return diagnosis in event.follows
        return isinstance(event, Failure) and event.joins and closing.event.approval in event.follows

    return closing_flaw(book.without(overtakes), closing, is_new=True) is None


def why_not_fixed(
    book: EventLog, finding: Finding, approval: Approval, receipt: Receipt, *, is_new: bool
) -> str | None:
    cause, platform = approval.diagnosis.event.cause, receipt.identity.platform
    if (receipt.row, receipt.target, receipt.verdict) != (finding.row, finding.target, "pass"):
        return "the receipt is no pass of the finding's target"
    if receipt.partial:
        return "only some of the cases ran"
    if approval.review.id not in receipt.approvals:
        return "the run came before the approval"
    anchored_on = sorted({failure.platform for failure in finding.openings if failure.anchored})
    if anchored_on and cause != "environment" and platform not in anchored_on:
        return f"it failed against the anchor for {anchored_on[0]}, and must pass there"
    if edited := unapproved_inputs(book, finding, receipt.inputs, platform, is_new=is_new):
        return f"the run used an edit of {edited[0]} that no approved revision of this finding allows"
    if cause == "product" and receipt.build in {failure.build for failure in finding.failures}:
        return "the cause is product, but the executable, source tree, dump and runtime are those that failed"
    return None


def unapproved_inputs(
    book: EventLog, finding: Finding, inputs: dict[str, str], platform: str, *, is_new: bool = True
) -> list[str]:
    """The keys whose values are neither those of the failure nor reached from them by revisions that it allows."""
    here = [failure for failure in finding.openings if failure.platform == platform]
    found = []
    for key in sorted({*inputs, *(key for failure in finding.openings for key in failure.inputs)}):
        is_anchor = key.startswith("anchor:")
        if is_anchor and not (here and key.endswith(f"/{platform}")):
            continue
        if not _may_pass_with(book, here if is_anchor else finding.openings, key, inputs.get(key), is_new):
            found.append(key)
    return found


def _may_pass_with(book: EventLog, failures: list[Failure], key: str, value: str | None, is_new: bool) -> bool:
    failed_with = {failure.inputs.get(key) for failure in failures}
    failed_with |= {failure.committed[key] for failure in failures if key in failure.committed}
    if value in failed_with:
        return True
    links = approved_links(book, key)
    earlier = {name for failure in failures for name in failure.follows}
    later = [link for link in links if link.revision.id not in earlier]
    allowed = [link for link in later if not refusal(book, link.revision.event, link.change)]
    if value in reachable(failed_with, allowed):
        return True
    # A revision that landed before the finding did could not name it, and the trunk's value shows that it landed.
    # The trunk moves on, so that is asked only when a closing is written and when the guard first sees it.
    landed = reachable(failed_with, links)
    if is_new:
        landed &= book.trunk_values(key)
    return value in reachable(landed, allowed)
