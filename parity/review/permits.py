"""What a finding's reviewed cause, or its retirement, lets a revision change."""

from typing import NamedTuple

from parity.review.chains import approved_links
from parity.review.endings import what_remains
from parity.review.log.event_log import EventLog, Finding
from parity.review.log.events import REVISIONS, StoredEvent
from parity.schema.changes import changed_keys
from parity.schema.review import Cause, Change, Diagnosis, Review, Revision
from parity.workspace.items import GOLDEN_KINDS, bears_on, split_key

CONTRACT_FIELDS = frozenset(
    {
        "limits",
        "gate",
        "dtype",
        "logprobs",
        "timeout",
        "reprompts",
        "cases",
        "ignore_eos",
        "tokenize",
        "sources",
        "required",
    }
)
"""The fields of a target that say what is checked, and how strictly."""
_ARTIFACT_FIELDS = frozenset({"artifacts", "model"})
_KERNEL_CONTRACT_KINDS = ("contract", "checks", "tools", "baseline")
ALLOWS: dict[Cause, str] = {
    "product": "only its own anchor, given a receipt that passes the unchanged oracle gate",
    "artifact": "only the pin or the prompts, and the goldens with them",
    "anchor": "only the golden that it failed against",
    "contract": "only its own limits",
    "environment": "no change",
}


class Approval(NamedTuple):
    diagnosis: StoredEvent[Diagnosis]
    review: StoredEvent[Review]


class Refusal(NamedTuple):
    reason: str
    advice: str


_UNNAMED = Refusal(
    "the revision names no finding of this row and target",
    "Have the failure diagnosed, and name its finding with --finding in a new revision.",
)


def standing_approvals(book: EventLog, finding: Finding) -> list[Approval]:
    """The approvals that can close a finding."""
    diagnoses = [each for each in book.diagnoses(finding) if not is_void(book, finding, each)]
    return [Approval(diagnosis, review) for diagnosis in diagnoses for review in book.approvals(diagnosis)]


def reviewed_causes(book: EventLog, finding: Finding) -> set[Cause]:
    """There are several only when branches diagnosed one finding."""
    return {approval.diagnosis.event.cause for approval in standing_approvals(book, finding)}


def is_void(book: EventLog, finding: Finding, diagnosis: StoredEvent[Diagnosis]) -> bool:
    """A new build that still fails after the approval shows that a product diagnosis did not explain it."""
    failed_after = {name for failure in finding.failures for name in failure.follows}
    return diagnosis.event.cause == "product" and any(each.id in failed_after for each in book.approvals(diagnosis))


def changed_fields(change: Change) -> set[str]:
    before, after = (value if isinstance(value, dict) else {} for value in (change.before, change.after))
    return set(changed_keys(before, after))


def is_new_model(change: Change) -> bool:
    """Whether it pins other weights, rather than the same ones in another place."""
    if split_key(change.key)[0] != "pin":
        return False
    return change.before is None or bool(changed_fields(change) & {"files", "seeded"})


def refusal(book: EventLog, revision: Revision, change: Change) -> Refusal | None:
    """None if a finding that the revision names allows the change, and otherwise why none does."""
    named = [book.findings[name] for name in revision.findings if name in book.findings]
    concerned = [finding for finding in named if bears_on(change.key, finding.row, finding.target)]
    refusals = [_refusal(book, revision, change, finding) for finding in concerned]
    if not refusals:
        return _UNNAMED
    return None if None in refusals else refusals[0]


def _refusal(book: EventLog, revision: Revision, change: Change, finding: Finding) -> Refusal | None:
    causes = reviewed_causes(book, finding)
    if any(_allows(book, cause, revision, change, finding) for cause in causes):
        return None
    resolution = revision.resolves.get(finding.id)
    if resolution and revision.strict and not causes and (remains := what_remains(book, revision, finding)):
        return Refusal(
            f"{finding.id} has no approved diagnosis, which it needs because {remains}",
            f"Run `parity diagnose {finding.id} --cause CAUSE --summary TEXT`, and have a second signer approve.",
        )
    if resolution == "retired" and not change.refresh:
        return _retirement_refusal(revision, finding)
    if resolution and split_key(change.key)[0] in GOLDEN_KINDS:
        return _superseded_golden_refusal(revision, change, finding)
    if resolution and not ("product" in causes and _weakens(revision, change)):
        return None
    if not causes:
        return Refusal(f"{finding.id} has no approved diagnosis", f"`parity status {finding.row}` has its next step.")
    cause = min(causes)
    advice = "Undo it or, if the cause is wrong, have another diagnosis approved."
    if split_key(change.key)[0] in ("target", "baseline") and not _weakens(revision, change):
        advice = f"Undo it or, if it is itself the mend, run `parity revise --finding {finding.id} --supersede`."
    return Refusal(f"the cause of {finding.id} is {cause}, which allows {ALLOWS[cause]}", advice)


def _retirement_refusal(revision: Revision, finding: Finding) -> Refusal | None:
    target = f"target:{finding.row}/{finding.target}"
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
    return _has_new_model(revision, row) or any(each.key.startswith(f"prompts:{row}/") for each in revision.changes)


def outlasts_superseding(book: EventLog, finding: Finding, superseding: Revision, change: Change) -> bool:
    """Whether a product fault still forbids a change: with the same model, two revisions may do no more than one."""
    if superseding.resolves[finding.id] == "retired" or "product" not in reviewed_causes(book, finding):
        return False
    adds_anchor = change.key.startswith("anchor:") and change.old is None
    return not adds_anchor and not _has_new_model(superseding, finding.row) and _weakens(superseding, change)


def _has_new_model(revision: Revision, row: str) -> bool:
    return any(change.key == f"pin:{row}" and is_new_model(change) for change in revision.changes)


def _weakens(revision: Revision, change: Change) -> bool:
    """Whether the same faulty product might pass because of this change."""
    kind, row, _ = split_key(change.key)
    if kind == "target":
        return bool(changed_fields(change) & {*CONTRACT_FIELDS, "platform"})  # the platform selects the anchor
    if kind == "prompts":
        return not _has_new_model(revision, row)
    return kind not in ("pin", "baseline")


def _allows(book: EventLog, cause: Cause, revision: Revision, change: Change, finding: Finding) -> bool:
    kind = split_key(change.key)[0]
    if kind == "target":
        fields = {"artifact": _ARTIFACT_FIELDS, "contract": CONTRACT_FIELDS}.get(cause)
        return fields is not None and change.new is not None and changed_fields(change) <= fields
    if cause == "product":
        return kind == "anchor" and _passes_oracle(book, revision, change, finding)
    if cause == "artifact":
        if kind in GOLDEN_KINDS:
            return not change.refresh and _follows_new_inputs(book, revision, finding)
        return kind in ("pin", "prompts")
    if cause == "anchor":
        return _failed_against(finding, change)
    return cause == "contract" and kind in _KERNEL_CONTRACT_KINDS


def _follows_new_inputs(book: EventLog, revision: Revision, finding: Finding) -> bool:
    """The pin or the prompts may have been corrected by an earlier revision of the same finding."""
    earlier = [each.event for each in book.revisions if finding.id in each.event.findings and book.approvals(each)]
    return any(_has_new_inputs(each, finding.row) for each in (revision, *earlier))


def _failed_against(finding: Finding, change: Change) -> bool:
    kind = split_key(change.key)[0]
    if kind == "anchor":
        platform = change.key.rpartition("/")[2]
        return change.old is None or platform in {failure.platform for failure in finding.failures}
    codes = {symptom.code for symptom in finding.first.symptoms}
    left_only_its_anchor = finding.first.anchored and codes == {"divergence"}
    return kind == "reference" or (kind == "oracle" and not left_only_its_anchor)


def _passes_oracle(book: EventLog, revision: Revision, change: Change, finding: Finding) -> bool:
    sealed = book.receipt(REVISIONS, revision.receipt) if revision.receipt else None
    if sealed is None:
        return False
    receipt = sealed.receipt
    if receipt.verdict != "pass" or receipt.partial or receipt.inputs.get(change.key) != change.new:
        return False
    gate = (f"oracle:{finding.row}", f"target:{finding.row}/{finding.target}")
    if any(each.key in gate for each in revision.changes):
        return False
    return all(receipt.inputs.get(key) in _sound_values(book, finding, key) for key in gate)


def _sound_values(book: EventLog, finding: Finding, key: str) -> set[str | None]:
    """A gate that has moved since the failure must have moved by an approved revision."""
    return {finding.first.inputs.get(key), *(link.change.new for link in approved_links(book, key))}
