"""The guard's check of protected values: every change must be covered, from its old value to its new one."""

from dataclasses import dataclass
from shlex import quote

from parity.review.diff.changes import describe
from parity.review.log.event_log import EventLog, Finding
from parity.review.policy.coverage import coverage
from parity.review.policy.location import findings_that_hold, is_free, moves_only_the_engine
from parity.review.policy.permissions import is_new_model
from parity.review.policy.rules import Rule, Violation
from parity.review.policy.state import state_of
from parity.review.signing.trust import WORKING_ALONE, advice_without_a_key
from parity.schema.keys import Key
from parity.schema.review import Change, Policy, Revision, StoredEvent


@dataclass(frozen=True, slots=True)
class BaseBranch:
    """The branch that a change will merge into."""

    ref: str
    log: EventLog
    """Only the events that have landed there."""
    policy: Policy


def check_change(
    log: EventLog, base: BaseBranch, change: Change, *, changed_in_base: bool
) -> Violation | Change | None:
    """Return why the guard blocks a change, the change itself if the policy frees it, or None if it is covered."""
    landed = base.log
    used = {each.id for each in landed.approved_revisions([change.key])}
    closed = {each.id for each in landed.findings_of(change.key.row) if not state_of(landed, each).is_open}
    findings = [each for each in log.findings_of(change.key.row) if each.id not in closed]
    is_covered, objection = coverage(log, change, used, findings)
    if is_covered:
        return None
    if objection:
        approved = f"{describe(change)}, and revision {objection.revision.short} is approved."
        return Violation(change.path, objection.rule, f"{approved} But {objection.reason}. {objection.advice}")
    is_rejected = any(map(log.rejections, _revisions_of(log, change)))
    if base.policy.free_engine_location and not is_rejected and is_free(log, change, used, findings):
        return change
    rule, advice = _why_uncovered(log, change, quote(base.ref), findings, changed_in_base)
    if base.policy.free_engine_location and moves_only_the_engine(change) and not is_rejected:
        holding = findings_that_hold(change, findings)[0]
        advice += f" The policy would free this change, but for the finding {holding.id}."
    if log.trust.sole_signer and not log.trust.self_review and change.key.row:
        advice += f" {WORKING_ALONE}"
    return Violation(change.path, rule, describe(change) + advice)


def _why_uncovered(
    log: EventLog, change: Change, ref: str, findings: list[Finding], changed_in_base: bool
) -> tuple[Rule, str]:
    """Return the rule that a change without approved revisions breaks, and the end of the sentence about it."""
    if not log.trust.signers:
        advice = "Undo it, or land signers first with `parity signer add WHO PUBLIC_KEY_FILE`."
        return Rule.NEEDS_REVISION, f", and the base has no signers to approve that. {advice}"
    exact = _revisions_of(log, change)
    unapproved = [each for each in exact if not log.approvals(each)]
    if waiting := [each for each in unapproved if not log.rejections(each)]:
        short = waiting[-1].short
        return Rule.NEEDS_APPROVAL, f", and revision {short} awaits a second signer: `parity review {short}`."
    if unapproved:
        rejected = f"{log.rejections(unapproved[-1])[0].signer} rejected revision {unapproved[-1].short}"
        settle = f"they can approve it after all with `parity review {unapproved[-1].short}`"
        return Rule.REJECTED, f", and {rejected}. Undo it, or settle that review: {settle}."
    command, no_key = _covering_command(log, change, ref, findings), advice_without_a_key(log.trust.signers)
    if changed_in_base:
        merge = f"Run `git merge {ref}` or rebase, and then {command}."
        return Rule.NEEDS_REVISION, f", both here and in the base. {merge} {no_key}"
    if exact:
        used = f"Revision {exact[-1].short} approved that once, and an approval works once"
        return Rule.NEEDS_REVISION, f". {used}. Make a new one: {command}. {no_key}"
    advice = f" without an approved revision. Undo it, or run {command} and have a second signer approve."
    if change.refresh:
        advice += " It changes IDs for the same pin and prompts, so the revision must name a diagnosed finding."
    return Rule.NEEDS_REVISION, f"{advice} {no_key}"


def _covering_command(log: EventLog, change: Change, ref: str, findings: list[Finding]) -> str:
    """Return the command that signs a revision of a change. Other weights or prompts need a new oracle with it."""
    key = change.key
    has_oracle = bool(key.row) and {Key.of("pin", key.row), Key.of("oracle", key.row)} <= log.items(key.row).keys()
    command = (
        f"golden propose {key.row}" if has_oracle and (key.kind == "prompts" or is_new_model(change)) else "revise"
    )
    concerned = [each for each in findings if key.bears_on(each.row, each.target) and state_of(log, each).is_open]
    return f"`parity {command}{''.join(f' --finding {each.id}' for each in concerned)} --base {ref} --reason TEXT`"


def _revisions_of(log: EventLog, change: Change) -> list[StoredEvent[Revision]]:
    """Return the revisions that hold exactly this change, whether or not they are approved."""
    wanted = (change.key, change.old, change.new)
    return [
        revision
        for revision in log.revisions
        if wanted in ((each.key, each.old, each.new) for each in revision.event.changes)
    ]
