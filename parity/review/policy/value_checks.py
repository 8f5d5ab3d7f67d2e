"""The guard's check of protected values: every change must be covered, from its old value to its new one."""

from shlex import quote

from parity.review.diff.changes import describe
from parity.review.log.event_log import EventLog
from parity.review.policy.coverage import coverage
from parity.review.policy.permissions import is_new_model
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.state import state_of
from parity.schema.review import Change, Revision, StoredEvent


def check_change(
    log: EventLog, landed: EventLog, change: Change, ref: str, *, changed_in_base: bool
) -> Violation | None:
    """Return why the guard blocks a change, if it does. `landed` holds only the events of the base, named `ref`."""
    used = {each.id for each in landed.approved_revisions([change.key])}
    closed = {each.id for each in landed.findings_of(change.key.row) if not state_of(landed, each).is_open}
    findings = [each for each in log.findings_of(change.key.row) if each.id not in closed]
    is_covered, objection = coverage(log, change, used, findings)
    if is_covered:
        return None
    if objection:
        approved = f"{describe(change)}, and revision {objection.revision.short} is approved."
        return Violation(change.path, objection.rule, f"{approved} But {objection.reason}. {objection.advice}")
    rule, advice = _why_uncovered(log, change, ref, changed_in_base)
    return Violation(change.path, rule, describe(change) + advice)


def _why_uncovered(log: EventLog, change: Change, ref: str, changed_in_base: bool) -> tuple[Rule, str]:
    """Return the rule that a change without approved revisions breaks, and the end of the sentence about it."""
    ref = quote(ref)
    revise = f"`parity revise --base {ref} --reason TEXT`"
    if not log.trust.signers:
        advice = "Undo it, or land signers first with `parity signer add`."
        return Rule.NEEDS_REVISION, f", and the base has no signers to approve that. {advice}"
    exact = _revisions_of(log, change)
    unapproved = [each for each in exact if not log.approvals(each)]
    if waiting := [each for each in unapproved if not log.rejections(each)]:
        short = waiting[-1].short
        return Rule.NEEDS_APPROVAL, f", and revision {short} awaits a second signer: `parity review {short}`."
    if unapproved:
        rejected = f"{log.rejections(unapproved[-1])[0].signer} rejected revision {unapproved[-1].short}"
        return Rule.REJECTED, f", and {rejected}. Undo it, or settle that review."
    if changed_in_base:
        return Rule.NEEDS_REVISION, f", both here and in the base. Run `git merge {ref}` or rebase, and then {revise}."
    if exact:
        used = f"Revision {exact[-1].short} approved that once, and an approval works once"
        return Rule.NEEDS_REVISION, f". {used}. Make a new one: {revise}."
    if change.new and is_new_model(change):
        revise = f"`parity golden propose {change.key.row} --base {ref} --reason TEXT`"
    advice = f" without an approved revision. Undo it, or run {revise} and have a second signer approve."
    if change.refresh:
        advice += " It changes IDs for the same pin and prompts, so the revision must name a diagnosed finding."
    return Rule.NEEDS_REVISION, advice


def _revisions_of(log: EventLog, change: Change) -> list[StoredEvent[Revision]]:
    """Return the revisions that hold exactly this change, whether or not they are approved."""
    wanted = (change.key, change.old, change.new)
    return [
        revision
        for revision in log.revisions
        if wanted in ((each.key, each.old, each.new) for each in revision.event.changes)
    ]
