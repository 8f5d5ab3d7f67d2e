"""What an open finding needs next, as a command to paste."""

from dataclasses import dataclass

from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.closings import unapproved_inputs
from parity.review.policy.endings import are_other_weights, why_diagnosis_is_needed
from parity.review.policy.pending import still_applies
from parity.review.policy.since_failure import changed_inputs, changes_since_failure, current_inputs
from parity.review.policy.state import FindingState
from parity.schema.keys import Key
from parity.schema.review import Cause, Revision, StoredEvent
from parity.schema.row import Row
from parity.workspace.row_kind import kind_of


@dataclass(frozen=True, slots=True)
class Step:
    what: str
    command: str


def next_step(log: WorkingEventLog, state: FindingState, row: Row | None) -> Step:
    finding = state.finding
    if state.stage == "diagnosed" and state.diagnosis:
        return Step("a second signer reviews the diagnosis", f"parity review {state.diagnosis.short}")
    if waiting := _waiting_revisions(log, finding):
        return Step("a second signer reviews the revision", f"parity review {waiting[-1].short}")
    diagnose = f"parity diagnose {finding.id} --cause product --summary 'WHAT WENT WRONG'"
    if not log.signers:
        return Step(f"list the signers, then `{diagnose}`", "parity signer add WHO PUBLIC_KEY_FILE")
    if row is None or finding.target not in row.targets:
        if state.stage != "reviewed" and (remains := _why_not_retired(log, finding)):
            return Step(f"{remains}, so sign a diagnosis", diagnose)
        return Step("its target is gone, so retire it", f"parity revise {_finding_flags(finding)}")
    if state.stage == "reviewed" and state.diagnosis:
        return _remedy(log, finding, state.diagnosis.event.cause, has_goldens=kind_of(row).has_goldens)
    if _is_from_an_old_pin(log, finding):
        if not _has_other_weights(log, finding):
            return Step("its pin has moved, so a diagnosis needs a new run", f"parity reproduce {finding.id}")
        what = f"its pin has changed, so supersede it (or, if it still fails, `parity reproduce {finding.id}`)"
        return Step(what, f"parity revise {_finding_flags(finding)} --supersede")
    if state.stage == "rejected":
        return Step("the diagnosis was rejected, so write another", diagnose)
    hint = f" (`parity explain {finding.row} --target {finding.target}` suggests one)"
    return Step(f"sign a diagnosis with its cause{hint if kind_of(row).has_goldens else ''}", diagnose)


def _finding_flags(finding: Finding) -> str:
    return f"--finding {finding.id} --reason 'WHY'"


def _waiting_revisions(log: WorkingEventLog, finding: Finding) -> list[StoredEvent[Revision]]:
    naming = (each for each in log.revisions if finding.id in each.event.findings)
    return [each for each in naming if not log.reviews(each) and still_applies(log, each.event)]


def _why_not_retired(log: WorkingEventLog, finding: Finding) -> str | None:
    retiring = [each.event for each in log.revisions if each.event.resolves.get(finding.id) == "retired"]
    return why_diagnosis_is_needed(log, retiring[-1], finding) if retiring else None


def _has_other_weights(log: WorkingEventLog, finding: Finding) -> bool:
    pins = (each for each in changes_since_failure(log, finding, supersede=True) if Key(each.key).kind == "pin")
    return any(are_other_weights(each.before, each.after or {}) for each in pins)


def _is_from_an_old_pin(log: WorkingEventLog, finding: Finding) -> bool:
    """Return whether no receipt of the finding is at today's pin, so that a diagnosis would have no evidence."""
    pin = Key.of("pin", finding.row)
    if pin not in changed_inputs(log, finding):
        return False
    return all(stored.receipt.inputs.get(pin) != log.digest(pin) for stored in log.receipts_of(finding))


def _remedy(log: WorkingEventLog, finding: Finding, cause: Cause, *, has_goldens: bool) -> Step:
    run, named = f"parity run {finding.row} --target {finding.target}", _finding_flags(finding)
    edited = unapproved_inputs(log, finding, current_inputs(log, finding), finding.first.platform)
    if cause in ("product", "environment"):
        if edited:
            undo = f"undo the edit of {edited[0]}, which this cause does not allow, and pass the gate"
            return Step(f"{undo} (if the edit is itself the mend: `parity revise {named} --supersede`)", run)
        return Step(f"mend the {'engine' if cause == 'product' else 'machine'} and pass the gate", run)
    if changed_inputs(log, finding) and not edited:
        return Step("pass the gate", run)
    if cause == "contract":
        return Step("edit the limit, and have that reviewed", f"parity revise {named}")
    if cause == "anchor" and not has_goldens:
        return Step("correct the reference, and have that reviewed", f"parity revise {named}")
    if cause == "anchor":
        target = f" --target {finding.target}" if finding.first.anchored else ""
        return Step("propose the corrected golden", f"parity golden propose {finding.row}{target} {named}")
    propose = f"parity golden propose {finding.row} {named}"
    if any(Key(key).kind in ("pin", "prompts") for key in edited):
        return Step("propose the golden for the corrected pin or prompts", propose)
    repin = "" if not has_goldens else f" (if the pin is what is wrong: `parity pin {finding.row} && {propose}`)"
    return Step(f"put the right files in place and pass the gate{repin}", run)
