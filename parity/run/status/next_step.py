"""What an open finding needs next, as a command to paste."""

from dataclasses import dataclass
from typing import Any, Literal

from parity.review.log.event_log import Finding
from parity.review.log.working_log import WorkingEventLog
from parity.review.policy.pending import changed_inputs, changes_since_failure, current_inputs, still_applies
from parity.review.policy.permissions import are_other_weights, why_diagnosis_is_needed
from parity.review.policy.state import FindingState, unapproved_inputs
from parity.review.trust import WORKING_ALONE, advice_without_a_key, has_one_person
from parity.store.records.judgement import Blame
from parity.store.records.keys import Key
from parity.store.records.review import Revision, StoredEvent
from parity.store.records.row import Row

Action = Literal["diagnose", "review", "revise", "propose-anchor", "run"]


@dataclass(frozen=True, slots=True)
class Step:
    what: str
    command: str
    action: Action | None = None
    """What the command does, if one command can do that for several findings."""


def next_step(log: WorkingEventLog, state: FindingState, row: Row | None) -> Step:
    finding = state.finding
    waiting = _waiting_revisions(log, finding)[-1:]
    if state.stage == "diagnosed" and state.diagnosis:
        if waiting and waiting[0].event.diagnosis == state.diagnosis.id:
            return _review(log, "the diagnosis and the revision", *waiting)
        return _review(log, "the diagnosis and the revision" if waiting else "the diagnosis", state.diagnosis, *waiting)
    if waiting and not _needs_a_diagnosis(state, waiting[0]):
        return _review(log, "the revision", *waiting)
    diagnose = diagnose_command([finding.id])
    if not log.signers:
        return Step(f"list the signers, then `{diagnose}`", "parity signer add WHO PUBLIC_KEY_FILE")
    if row is None or finding.target not in row.targets:
        if state.stage != "reviewed" and (remains := _why_not_retired(log, finding)):
            return Step(f"{remains}, so sign a diagnosis", diagnose)
        return Step("its target is gone, so retire it", f"parity revise {_finding_flags(finding)}")
    if state.stage == "reviewed" and state.diagnosis:
        return _remedy(log, finding, state.diagnosis.event.cause)
    if _is_from_an_old_pin(log, finding):
        if not _has_other_weights(log, finding):
            return Step("its pin has moved, so a diagnosis needs a new run", f"parity reproduce {finding.id}")
        what = f"its pin has changed, so supersede it (or, if it still fails, `parity reproduce {finding.id}`)"
        return Step(what, f"parity revise {_finding_flags(finding)} --supersede")
    if state.stage == "rejected":
        return Step("the diagnosis was rejected, so write another", diagnose, "diagnose")
    hint = f" (`parity explain {finding.row} --target {finding.target}` suggests one)"
    return Step(f"sign a diagnosis with its cause{hint if finding.has_oracle else ''}", diagnose, "diagnose")


def signing_advice(log: WorkingEventLog) -> str:
    """Return what stands between a reader and the commands that sign: having no key, or no second signer."""
    if not any(signer.active for signer in log.signers):
        return ""
    no_key = advice_without_a_key(log.signers)
    return f"{no_key} {WORKING_ALONE}" if has_one_person(log.signers) and not log.self_review else no_key


def diagnose_command(findings: list[str]) -> str:
    return f"parity diagnose {' '.join(findings)} --cause product --summary 'WHAT WENT WRONG'"


def _review(log: WorkingEventLog, what: str, *subjects: StoredEvent[Any]) -> Step:
    who = "a signer" if log.self_review else "a second signer"
    return Step(f"{who} reviews {what}", f"parity review {' '.join(each.short for each in subjects)}", "review")


def _needs_a_diagnosis(state: FindingState, revision: StoredEvent[Revision]) -> bool:
    """Return whether approving a revision first would only install a golden that the guard then blocks."""
    finding = state.finding
    if state.stage == "reviewed" or finding.id in revision.event.resolves:
        return False
    return any(each.refresh and each.key.bears_on(finding.row, finding.target) for each in revision.event.changes)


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


def _remedy(log: WorkingEventLog, finding: Finding, cause: Blame) -> Step:
    run, named = f"parity run {finding.row} --target {finding.target}", _finding_flags(finding)
    edited = unapproved_inputs(log, finding, current_inputs(log, finding), finding.first.platform)
    if cause in ("product", "environment"):
        if edited:
            undo = f"undo the edit of {edited[0]}, which this cause does not allow, and pass the gate"
            return Step(f"{undo} (if the edit is itself the mend: `parity revise {named} --supersede`)", run)
        return Step(f"mend the {'engine' if cause == 'product' else 'machine'} and pass the gate", run, "run")
    if changed_inputs(log, finding) and not edited:
        return Step("pass the gate", run, "run")
    if cause == "contract":
        return Step("edit the limit, and have that reviewed", f"parity revise {named}", "revise")
    if cause == "anchor" and not finding.has_oracle:
        return Step("correct the reference, and have that reviewed", f"parity revise {named}")
    if cause == "anchor" and finding.first.anchored:
        command = f"parity golden propose {finding.row} --target {finding.target} {named}"
        return Step("propose the corrected golden", command, "propose-anchor")
    if cause == "anchor":
        otherwise = f"if it comes out the same, the cause is another: `{diagnose_command([finding.id])}`"
        return Step(f"propose the corrected golden ({otherwise})", f"parity golden propose {finding.row} {named}")
    propose = f"parity golden propose {finding.row} {named}"
    if any(Key(key).kind in ("pin", "prompts") for key in edited):
        return Step("propose the golden for the corrected pin or prompts", propose)
    repin = f" (if the pin is what is wrong: `parity pin {finding.row} && {propose}`)" if finding.has_oracle else ""
    return Step(f"put the right files in place and pass the gate{repin}", run)
