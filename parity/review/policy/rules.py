"""The review policy as two tables: what the guard blocks, and what each diagnosed cause allows.

The other modules of this package apply them. `coverage.py` decides whether a change to a protected value is covered.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, StrEnum, auto

from parity.store.records.judgement import Blame


class Rule(StrEnum):
    """The guard's rules. Under each one stands what it blocks, and then the way forward."""

    # Protected values. See coverage.py.
    NEEDS_REVISION = "needs-revision"
    """A protected value changed, and no unused revision leads from its old value to its new one.
    Undo the change, or sign a revision with `parity revise` or `parity golden propose`."""
    NEEDS_APPROVAL = "needs-approval"
    """The change has a revision that nobody has approved.
    Have a second signer run `parity review`."""
    REJECTED = "rejected"
    """A signer rejected the change's revision.
    Undo the change, or have that signer approve it."""
    GOLDEN_REFRESH = "golden-refresh"
    """A golden's IDs changed for the same weights and prompts, and no diagnosed finding allows that.
    Have the failure diagnosed, and name its finding in a new revision."""
    OPEN_FINDING = "open-finding"
    """The change bears on an open finding whose cause does not allow it, or ends a finding that has no diagnosis.
    Have a diagnosis approved, name the finding in the revision, and change only what `PERMISSIONS` lists."""
    LINK = "link"
    """A protected file was replaced by a symbolic link.
    Put the file itself there."""

    # Findings. See record_checks.py and state.py.
    NEW_FINDING = "new-finding"
    """An undiagnosed finding arrives together with a change that may have caused it.
    Mend the failure and discard the finding, have it diagnosed, or land it in a change of its own."""
    UNREVIEWED_CLOSING = "unreviewed-closing"
    """A closing lacks an approved diagnosis, or a passing run that came after the approval.
    Delete the closing, and let `parity run` write one."""
    UNCOMMITTED_FIX = "uncommitted-fix"
    """A closing is committed without the edit that made its run pass.
    Commit that edit, or undo it and run again."""

    # Records and signatures. See record_checks.py.
    RECORD_CHANGED = "record-changed"
    """A file under findings/ was edited or deleted.
    Restore it from git."""
    MISSING_RECORD = "missing-record"
    """An event names a receipt, a diagnosis or a revision that is not there.
    Commit the missing file."""
    BAD_SIGNATURE = "bad-signature"
    """A new event is not signed with a key that is current in the base.
    Delete the event, and sign again with a listed key."""
    SELF_APPROVAL = "self-approval"
    """Signers approve their own work, and the base's policy does not allow that.
    Delete the approval, and ask a second signer."""
    FIRST_SIGNERS = "first-signers"
    """The change that adds the first signers also holds a review by them.
    Land the signers first."""
    RECOVERY = "recovery"
    """Lost keys are replaced without a review.
    Only an administrator can merge this, by overriding the guard."""


class Condition(Enum):
    """What must also hold before a cause allows a kind of value to change. `permissions.py` tests each one."""

    NONE = auto()
    PASSES_ORACLE_GATE = auto()
    """The revision carries a run of the new anchor that passes the oracle's gate, which is unchanged."""
    FOLLOWS_NEW_INPUTS = auto()
    """The golden is for other weights or prompts, which a revision of the same finding brings."""
    FAILED_AGAINST_IT = auto()
    """The golden is the one that the finding's run failed against."""


@dataclass(frozen=True, slots=True)
class Permission:
    """What a revision may change for a finding whose diagnosis is approved. Whatever is not listed is refused."""

    meaning: str
    """What the cause says is wrong, and what follows from that, for a reviewer."""
    summary: str
    """What may change in a few words, for messages."""
    values: Mapping[str, Condition] = field(default_factory=dict)
    """The kinds of protected value that may change, as in `Key.kind`."""
    target_fields: frozenset[str] = frozenset()
    """The fields of the finding's target that may change."""


CONTRACT_FIELDS = frozenset(
    {"limits", "gate", "dtype", "logprobs", "timeout", "reprompts", "quantized", "kv_cache"}
    | {"cases", "ignore_eos", "tokenize", "sources", "required", "attention_sums", "quantize_on_load"}
    | {"stages", "soak", "sampler", "long_prompt", "text_only"}
)
"""The fields of a target that say what is checked, and how strictly."""

LOCATION_FIELDS = frozenset({"url", "command", "serve", "env", "build", "timeout", "api_key_env"})
"""The fields of a target that the policy `free_engine_location` frees, together with a row's owner."""

OUTSIDE_THE_GATE = frozenset({"pin", "baseline"})
"""The kinds of value that cannot make a faulty product pass. A change of any other kind is assumed to be able to."""

PERMISSIONS: Mapping[Blame, Permission] = {
    "product": Permission(
        "the engine was wrong, so the oracle and the limits may not change",
        "only its own anchor, given a receipt that passes the unchanged oracle gate",
        {"anchor": Condition.PASSES_ORACLE_GATE},
    ),
    "artifact": Permission(
        "the weights, the tokenizer or a prompt was wrong, so the pin, the prompts and their goldens may change",
        "only the pin or the prompts, and the goldens with them",
        {
            "pin": Condition.NONE,
            "prompts": Condition.NONE,
            "oracle": Condition.FOLLOWS_NEW_INPUTS,
            "anchor": Condition.FOLLOWS_NEW_INPUTS,
            "quantized": Condition.NONE,
        },
        target_fields=frozenset({"artifacts", "quantized", "model"}),
    ),
    "anchor": Permission(
        "the golden was wrong, so a revision may replace it",
        "only the golden that it failed against",
        {"oracle": Condition.FAILED_AGAINST_IT, "anchor": Condition.FAILED_AGAINST_IT, "reference": Condition.NONE}
        | {"quantized": Condition.FAILED_AGAINST_IT},
    ),
    "contract": Permission(
        "a limit was wrong, so a revision may change that target's limits",
        "only its own limits",
        dict.fromkeys(("contract", "checks", "tools", "baseline", "quantized"), Condition.NONE),
        target_fields=CONTRACT_FIELDS,
    ),
    "environment": Permission("the machine was at fault, so nothing in the repository may change", "no change"),
}


@dataclass(frozen=True, slots=True)
class Violation:
    """One thing that the guard blocks."""

    path: str
    """The file at fault, relative to the workspace."""
    rule: Rule
    message: str
    """What is wrong in this case, and the command that mends it."""
