"""What an open finding needs next, as a command to paste."""

from dataclasses import dataclass

from parity.review.desk import Desk
from parity.review.state import State
from parity.schema.row import Row


@dataclass(frozen=True, slots=True)
class Step:
    what: str
    command: str


def next_step(desk: Desk, state: State, row: Row | None) -> Step:
    finding = state.finding
    revisions = [each for each in desk.revisions if finding.id in each.event.findings and not desk.rejections(each)]
    waiting = [each for each in revisions if not desk.approvals(each)]
    if state.stage == "diagnosed" and state.diagnosis:
        return Step("a second signer reviews the diagnosis", f"parity review {state.diagnosis.short}")
    if waiting:
        return Step("a second signer reviews the revision", f"parity review {waiting[-1].short}")
    if row is None or finding.target not in row.targets:
        return Step("its target is gone, so retire it", f"parity revise --finding {finding.id} --reason 'WHY'")
    if state.stage == "reviewed" and state.diagnosis:
        return _remedy(state, state.diagnosis.event.cause, revised=bool(revisions))
    diagnose = f"parity diagnose {finding.id} --cause product --summary 'WHAT WENT WRONG'"
    if not desk.signers:
        return Step(f"list the signers, then `{diagnose}`", "parity signer add WHO PUBLIC_KEY_FILE")
    if state.stage == "rejected":
        return Step("the diagnosis was rejected, so write another", diagnose)
    hint = "" if row.kernel else f" (`parity explain {finding.row} --target {finding.target}` suggests one)"
    return Step(f"sign a diagnosis with its cause{hint}", diagnose)


def _remedy(state: State, cause: str, *, revised: bool) -> Step:
    finding = state.finding
    run = f"parity run {finding.row} --target {finding.target}"
    named = f"--finding {finding.id} --reason 'WHY'"
    if revised:
        return Step("pass the gate", run)
    if cause == "anchor":
        target = f" --target {finding.target}" if finding.first.anchored else ""
        return Step("propose the corrected golden", f"parity golden propose {finding.row}{target} {named}")
    if cause == "contract":
        return Step("edit the limit, and have that reviewed", f"parity revise {named}")
    if cause == "artifact":
        repin = f"parity pin {finding.row} && parity golden propose {finding.row} {named}"
        return Step(f"put the right files in place and pass the gate (if the pin is what is wrong: `{repin}`)", run)
    return Step(f"mend the {'engine' if cause == 'product' else 'machine'} and pass the gate", run)
