"""Whether the findings that a revision names allow one of its changes, or may be ended by it."""

from typing import Any, NamedTuple

from parity.review.log.event_log import EventLog, Finding, approved_changes
from parity.review.log.events import REVISIONS
from parity.review.policy.rules import CONTRACT_FIELDS, OUTSIDE_THE_GATE, PERMISSIONS, Condition
from parity.store.records.changes import changed_keys
from parity.store.records.judgement import Blame
from parity.store.records.keys import Key
from parity.store.records.review import Change, Diagnosis, Review, Revision, StoredEvent
from parity.store.records.row import Pin
from parity.store.workspace.rows import row_names

_FIELDS_THAT_ONLY_JUDGE = frozenset(
    {"limits", "gate", "logprobs", "timeout", "reprompts", "cases", "ignore_eos", "tokenize"}
    | {"platform", "required", "sources", "attention_sums"}
)


class Approval(NamedTuple):
    diagnosis: StoredEvent[Diagnosis]
    review: StoredEvent[Review]


class Refusal(NamedTuple):
    reason: str
    advice: str


_UNNAMED = Refusal(
    "the revision names no finding of this row and target",
    "Undo it, or have the failure diagnosed and name its finding with --finding in a new revision.",
)


def valid_approvals(log: EventLog, finding: Finding) -> list[Approval]:
    """Return the approvals under which a passing run can close a finding."""
    diagnoses = [each for each in log.diagnoses(finding) if not is_disproved(log, finding, each)]
    return [Approval(diagnosis, review) for diagnosis in diagnoses for review in log.approvals(diagnosis)]


def reviewed_causes(log: EventLog, finding: Finding) -> set[Blame]:
    """Return a finding's approved causes. There are several only if several branches diagnosed it."""
    assumed = {each.event.cause for each in log.diagnoses(finding) if each.id == log.assumed} if log.assumed else set()
    return assumed | {approval.diagnosis.event.cause for approval in valid_approvals(log, finding)}


def is_disproved(log: EventLog, finding: Finding, diagnosis: StoredEvent[Diagnosis]) -> bool:
    """Return whether a new build still failed after a diagnosis with the cause product was approved."""
    failed_after = {name for failure in finding.failures for name in failure.follows}
    # A group's diagnosis can be rejected and approved again for the others' sake, which must not revive it here.
    approvals = log.all_reviews(diagnosis) if diagnosis.event.others else log.approvals(diagnosis)
    return diagnosis.event.cause == "product" and any(each.id in failed_after for each in approvals)


def changed_fields(change: Change) -> set[str]:
    before, after = (value if isinstance(value, dict) else {} for value in (change.before, change.after))
    return set(changed_keys(before, after))


def is_new_model(change: Change) -> bool:
    """Return whether a change pins other weights, rather than the same ones in another place."""
    if change.key.kind != "pin":
        return False
    return change.before is None or bool(changed_fields(change) & {"files", "seeded"})


def why_not_allowed(log: EventLog, revision: Revision, change: Change) -> Refusal | None:
    """Return why no finding that the revision names allows the change, or None if one does."""
    named = [log.findings[name] for name in revision.findings if name in log.findings]
    concerned = [finding for finding in named if change.key.bears_on(finding.row, finding.target)]
    refusals = [_why_finding_refuses(log, revision, change, finding) for finding in concerned]
    if not refusals:
        return _UNNAMED
    return None if None in refusals else refusals[0]


def _why_finding_refuses(log: EventLog, revision: Revision, change: Change, finding: Finding) -> Refusal | None:
    causes = reviewed_causes(log, finding)
    if any(_allows(log, cause, revision, change, finding) for cause in causes):
        return None
    resolution = revision.resolves.get(finding.id)
    if resolution and revision.strict and not causes and (remains := why_diagnosis_is_needed(log, revision, finding)):
        return Refusal(
            f"{finding.id} has no approved diagnosis, which it needs because {remains}",
            f"Run `parity diagnose {finding.id} --cause CAUSE --summary TEXT`, and have a second signer approve.",
        )
    if resolution == "retired" and not change.refresh:
        return _retirement_refusal(revision, finding)
    if resolution and change.key.is_golden:
        return _superseded_golden_refusal(revision, change, finding)
    if resolution and not ("product" in causes and _weakens(revision, change)):
        return None
    if not causes:
        return Refusal(f"{finding.id} has no approved diagnosis", f"`parity status {finding.row}` has its next step.")
    cause = min(causes)
    advice = "Undo it or, if the cause is wrong, have another diagnosis approved."
    if change.key.kind not in ("pin", "prompts") and not _weakens(revision, change):
        advice = f"Undo it or, if it is itself the mend, run `parity revise --finding {finding.id} --supersede`."
    return Refusal(f"the cause of {finding.id} is {cause}, which allows {PERMISSIONS[cause].summary}", advice)


def _retirement_refusal(revision: Revision, finding: Finding) -> Refusal | None:
    target = finding.target_key
    if any(change.key == target and change.new is None for change in revision.changes):
        return None
    return Refusal(f"{finding.id} cannot be retired while its target remains", "Remove the target, or mend it.")


def _superseded_golden_refusal(revision: Revision, change: Change, finding: Finding) -> Refusal | None:
    if not change.refresh and _has_new_inputs(revision, finding.row):
        return None
    return Refusal(
        f"only a new pin or contract supersedes {finding.id}, and this golden is for the same pin and prompts",
        "If the golden is wrong, have the cause anchor approved, and leave out --supersede.",
    )


def _has_new_inputs(revision: Revision, row: str) -> bool:
    return _has_new_model(revision, row) or any(each.key.is_of("prompts", row) for each in revision.changes)


def stays_forbidden(log: EventLog, finding: Finding, superseding: Revision, change: Change) -> bool:
    """Return whether a superseded product fault still forbids a change.

    As long as the model is the same, a second revision may not weaken a gate that the first could not.
    """
    if superseding.resolves[finding.id] == "retired" or "product" not in reviewed_causes(log, finding):
        return False
    adds_anchor = change.key.kind == "anchor" and change.old is None
    return not adds_anchor and not _has_new_model(superseding, finding.row) and _weakens(superseding, change)


def _has_new_model(revision: Revision, row: str) -> bool:
    return any(change.key == Key.of("pin", row) and is_new_model(change) for change in revision.changes)


def _weakens(revision: Revision, change: Change) -> bool:
    """Return whether the same faulty product might pass because of this change."""
    kind, row = change.key.kind, change.key.row
    if kind == "target":
        return bool(changed_fields(change) & {*CONTRACT_FIELDS, "platform"})  # the platform selects the anchor
    if kind == "prompts":
        return not _has_new_model(revision, row)
    return kind not in OUTSIDE_THE_GATE


def _allows(log: EventLog, cause: Blame, revision: Revision, change: Change, finding: Finding) -> bool:
    """Return whether the table of permissions lets this cause make a change."""
    permission = PERMISSIONS[cause]
    if change.key.kind == "target":
        fields = permission.target_fields
        return bool(fields) and change.new is not None and changed_fields(change) <= fields
    match permission.values.get(change.key.kind):
        case Condition.NONE:
            return True
        case Condition.PASSES_ORACLE_GATE:
            return _passes_oracle(log, revision, change, finding)
        case Condition.FOLLOWS_NEW_INPUTS:
            return not change.refresh and _follows_new_inputs(log, revision, finding)
        case Condition.FAILED_AGAINST_IT:
            return _failed_against(finding, change)
        case None:
            return False


def _follows_new_inputs(log: EventLog, revision: Revision, finding: Finding) -> bool:
    """Return whether this revision, or an approved one of the same finding, brings other weights or prompts."""
    earlier = [each.event for each in log.revisions if finding.id in each.event.findings and log.approvals(each)]
    return any(_has_new_inputs(each, finding.row) for each in (revision, *earlier))


def _failed_against(finding: Finding, change: Change) -> bool:
    """Return whether the finding's run failed against the golden that changes. A first anchor counts too."""
    if change.key.kind == "anchor":
        return change.old is None or change.key.platform in {failure.platform for failure in finding.failures}
    return not finding.left_only_its_anchor


def _passes_oracle(log: EventLog, revision: Revision, change: Change, finding: Finding) -> bool:
    """Return whether the revision carries a whole, passing run with the new anchor and an unchanged gate."""
    name = revision.receipt_for(change.key)
    stored = log.receipt(REVISIONS, name) if name else None
    if stored is None:
        return False
    receipt = stored.receipt
    if receipt.verdict != "pass" or receipt.scope != "whole" or receipt.inputs.get(change.key) != change.new:
        return False
    gate = (Key.of("oracle", finding.row), finding.target_key)
    if any(each.key in gate for each in revision.changes):
        return False
    return all(receipt.inputs.get(key) in _approved_values(log, finding, key) for key in gate)


def _approved_values(log: EventLog, finding: Finding, key: Key) -> set[str | None]:
    """Return the digest that a value had at the failure, and those that approved revisions have given it."""
    return {finding.first.inputs.get(key), *(link.change.new for link in approved_changes(log, key))}


def why_diagnosis_is_needed(log: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return why a revision that claims to end a finding needs an approved diagnosis, or None if it needs none."""
    if revision.resolves[finding.id] == "retired":
        successor = _successor(log, revision, finding)
        return successor and f"its target lives on as {successor}"
    return None if _has_other_weights(log, revision, finding) else "its target and its weights remain"


def are_other_weights(before: dict[str, Any] | None, after: dict[str, Any]) -> bool:
    """Return whether two pins differ in content. Moving, renaming, adding or leaving out a file is no such change."""
    if before is None:
        return _pins_weights(after)
    old, new = (set(pin.get("files", {}).values()) for pin in (before, after))
    return bool(old - new and new - old) or before.get("seeded") != after.get("seeded")


def _pins_weights(pin: dict[str, Any]) -> bool:
    return pin.keys() <= set(Pin.__struct_fields__)


def _pins_something_else(before: dict[str, Any] | None, after: dict[str, Any]) -> bool:
    """Return whether two pins differ. Weights are compared by content, and any other pin as it is written."""
    if _pins_weights(before or {}) and _pins_weights(after):
        return are_other_weights(before, after)
    return before != after


def _has_other_weights(log: EventLog, revision: Revision, finding: Finding) -> bool:
    key = finding.pin_key
    if (now := log.items(finding.row).get(key)) is None:
        return True
    repins = [change for change in revision.changes if change.key == key]
    return now.digest != finding.first.inputs.get(key) and any(are_other_weights(c.before, now.value) for c in repins)


def _successor(log: EventLog, revision: Revision, finding: Finding) -> str | None:
    """Return a target that runs the same weights in the same way as the removed one, under another name."""
    changes = {change.key: change for change in revision.changes}
    removal = changes.get(finding.target_key)
    if removal is None or removal.before is None:
        return None
    pin_key = finding.pin_key
    pin = changes.get(pin_key)
    for row in [finding.row] if pin_key in log.items(finding.row) else row_names(log.trees[0]):
        items = log.items(row)
        now = items[Key.of("pin", row)].value
        if pin and _pins_something_else(pin.before, now):
            continue
        for key, item in items.items():
            if key.kind == "target" and key != removal.key:
                differences = set(changed_keys(removal.before, item.value))
                replaces_it = key in changes and changes[key].old is None and not differences & {"engine", "backend"}
                if replaces_it or differences <= _FIELDS_THAT_ONLY_JUDGE:
                    return f"{key.row} {key.target}"
    return None
