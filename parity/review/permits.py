"""What a finding's reviewed cause, or its retirement, lets a revision change."""

from parity.review.book import Book, Finding
from parity.review.events import REVISIONS, Filed
from parity.schema.review import Cause, Change, Diagnosis, Review, Revision
from parity.workspace.items import GOLDEN_KINDS, bears_on, split_key

CONTRACT_FIELDS = frozenset({"limits", "gate", "dtype", "logprobs"})
_ARTIFACT_FIELDS = frozenset({"artifacts", "model"})
_MODEL_KINDS = ("pin", "prompts", "target", *GOLDEN_KINDS)
ALLOWS: dict[Cause, str] = {
    "product": "only its own anchor, given a receipt that passes the unchanged oracle gate",
    "artifact": "only the pin or the prompts, and the goldens with them",
    "anchor": "only the golden that it failed against",
    "contract": "only its own limits",
    "environment": "no change",
}


def standing_approvals(book: Book, finding: Finding) -> list[tuple[Filed[Diagnosis], Filed[Review]]]:
    """The approvals that can close a finding."""
    return [
        (diagnosis, approval)
        for diagnosis in book.diagnoses(finding)
        if not is_void(book, finding, diagnosis)
        for approval in book.approvals(diagnosis)
    ]


def is_void(book: Book, finding: Finding, diagnosis: Filed[Diagnosis]) -> bool:
    """A new build that still fails after the approval shows that a product diagnosis did not explain it."""
    later = {name for failure in finding.failures for name in failure.follows}
    return diagnosis.event.cause == "product" and any(approval.id in later for approval in book.approvals(diagnosis))


def changed_fields(change: Change) -> set[str]:
    before, after = (value if isinstance(value, dict) else {} for value in (change.before, change.after))
    return {name for name in before | after if before.get(name) != after.get(name)}


def refusal(book: Book, revision: Revision, change: Change) -> str | None:
    """None if a finding that the revision names allows the change, and otherwise why none does."""
    named = [book.findings[name] for name in revision.findings if name in book.findings]
    reasons = [_refusal(book, revision, change, each) for each in named if bears_on(change.key, each.row, each.target)]
    return None if None in reasons else next(iter(reasons), "the revision names no finding of this row and target")


def _refusal(book: Book, revision: Revision, change: Change, finding: Finding) -> str | None:
    causes = {diagnosis.event.cause for diagnosis, _ in standing_approvals(book, finding)}
    if any(_allows(book, cause, revision, change, finding) for cause in causes):
        return None
    kind, resolution = split_key(change.key)[0], revision.resolves.get(finding.id)
    if resolution and change.refresh:
        return f"only a new pin or contract supersedes {finding.id}, and these are new IDs for the same pin and prompts"
    if resolution == "retired":
        target = f"target:{finding.row}/{finding.target}"
        gone = any(each.key == target and each.new is None for each in revision.changes)
        return None if gone else f"{finding.id} cannot be retired while its target remains"
    loosens = kind not in _MODEL_KINDS or (kind == "target" and changed_fields(change) & CONTRACT_FIELDS)
    if resolution and not ("product" in causes and loosens):
        return None
    if not causes:
        return f"{finding.id} has no approved diagnosis"
    return f"the cause of {finding.id} is {(cause := min(causes))}, which allows {ALLOWS[cause]}"


def _allows(book: Book, cause: Cause, revision: Revision, change: Change, finding: Finding) -> bool:
    kind = split_key(change.key)[0]
    edited = kind == "target" and change.new is not None
    if cause == "product":
        return kind == "anchor" and _passes_oracle(book, revision, change, finding)
    if cause == "artifact":
        if kind in GOLDEN_KINDS:
            return not change.refresh and any(split_key(each.key)[0] in ("pin", "prompts") for each in revision.changes)
        return kind in ("pin", "prompts") or (edited and changed_fields(change) <= _ARTIFACT_FIELDS)
    if cause == "anchor":
        left_only_its_anchor = finding.first.anchored and {each.code for each in finding.first.symptoms} == {
            "divergence"
        }
        return kind in ("anchor", "reference") or (kind == "oracle" and not left_only_its_anchor)
    return cause == "contract" and (kind not in _MODEL_KINDS or (edited and changed_fields(change) <= CONTRACT_FIELDS))


def _passes_oracle(book: Book, revision: Revision, change: Change, finding: Finding) -> bool:
    if not (sealed := revision.receipt and book.receipt(REVISIONS, revision.receipt)):
        return False
    receipt, gate = sealed.receipt, (f"oracle:{finding.row}", f"target:{finding.row}/{finding.target}")
    unchanged = not any(each.key in gate for each in revision.changes)
    same_gate = all(
        receipt.inputs.get(key) == finding.first.inputs.get(key) or _is_current(book, finding, receipt.inputs, key)
        for key in gate
    )
    return (
        receipt.verdict == "pass"
        and not receipt.partial
        and receipt.inputs.get(change.key) == change.new
        and unchanged
        and same_gate
    )


def _is_current(book: Book, finding: Finding, inputs: dict[str, str], key: str) -> bool:
    """A gate that has moved since the failure must have moved by an approved revision."""
    return any(
        each.key == key and each.new == inputs.get(key)
        for filed in book.approved_revisions([key])
        for each in filed.event.changes
    )
