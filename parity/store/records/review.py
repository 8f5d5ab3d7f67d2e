"""The events under findings/. Each is a file named by its digest, and names the events that it follows."""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, Literal, TypeVar

from msgspec import Meta

from parity.store.records.codec import Name, Record, Sha256, canonical, digest, plain
from parity.store.records.judgement import Blame
from parity.store.records.keys import Key

Resolution = Literal["superseded", "retired"]
FindingId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,135}\Z")]


class Policy(Record):
    format: int = 1
    self_review: bool = False
    free_engine_location: bool = False
    """Whether the settings that say where an engine lives may change without a review, while no finding is open."""


class Tally(Record):
    """How often a finding's target was tried, and how often it failed."""

    failures: int
    tries: int
    flaky: bool = False
    """The same build has both failed and passed, or has failed in different ways."""


class Symptom(Record):
    """One part of what makes a failure the same failure."""

    code: str
    case: str | None = None
    prompt: int | None = None
    position: int | None = None
    expected: int | None = None
    actual: int | None = None
    detail: str | None = None
    """An error's message, without the paths, numbers and times that differ from run to run."""


class FixedFile(Record):
    """A source file that differed between a finding's failure and the pass that closed it."""

    path: str
    without: list[str | None]
    """git's IDs of its versions that lack the fix. None stands for no file."""
    required: bool = False
    """The pass used an uncommitted edit of it. Of the files that are not required, any one shows the fix."""


class Signature(Record):
    signer: str
    ssh: str
    """An armoured SSH signature of the event's canonical JSON, taken without this field."""


class Change(Record):
    """One protected value, by its digest before and after. None means that it does not exist."""

    key: Key
    path: str
    old: Sha256 | None
    new: Sha256 | None
    before: Any = None
    after: Any = None
    refresh: bool = False
    """A golden's IDs changed although its prompts and the pinned files did not."""

    def __post_init__(self) -> None:
        for value, claimed in ((self.before, self.old), (self.after, self.new)):
            if value is not None and digest(value) != claimed:
                raise ValueError(f"What it shows for {self.key} is not what its hashes cover")


class Event(Record, tag_field="kind", kw_only=True):
    format: int
    created: str
    """For people only. No state depends on a clock."""
    follows: list[Sha256] = []


class Failure(Event, tag="failure"):
    """A failing run that opens a finding or joins it. It follows the approvals and revisions known at the time."""

    finding: FindingId
    row: Name
    target: Name
    receipt: Sha256
    symptoms: list[Symptom]
    platform: str
    build: Sha256
    inputs: dict[str, Sha256]
    committed: dict[str, Sha256 | None] = {}
    """The committed value of each input that differed from it."""
    anchored: bool = False
    drift: float | None = None
    """Only older failures have it. The receipt holds the same."""
    joins: bool = False
    unlanded: dict[str, str | None] = {}
    """The trunk's version of each source file that the run had in another version."""
    tally: Tally | None = None
    """For a failure that has come and gone, the count up to and including this run."""
    whole_receipt: Sha256 | None = None
    """The ID of the run's own receipt, where `receipt` is an abridged copy."""


class Passed(Event, tag="passed"):
    """A passing run that left a finding open. It follows the approvals known at the time."""

    finding: FindingId
    receipt: Sha256
    tally: Tally


class Reproduction(Event, tag="reproduction"):
    """A record that somebody ran a finding's target again."""

    finding: FindingId
    receipt: Sha256
    who: str
    where: str
    outcome: Literal["same", "different", "passed"]


class Closing(Event, tag="closing"):
    """A claim that a finding is fixed. It counts only while its approval, its receipt and the sources support it."""

    finding: FindingId
    approval: Sha256
    receipt: Sha256
    fix: list[FixedFile] = []


class Signed(Event, kw_only=True):
    signature: Signature | None = None


class Diagnosis(Signed, tag="diagnosis"):
    """A signed statement of the cause of some findings. For those, it replaces the diagnoses that it follows."""

    finding: FindingId
    cause: Blame
    summary: str
    evidence: Annotated[list[Sha256], Meta(min_length=1)]
    remedy: str = ""
    context: list[Sha256] = []
    others: list[FindingId] = []
    """Further findings with the same cause. Each keeps its evidence in its own folder."""

    @property
    def findings(self) -> list[str]:
        return list(dict.fromkeys([self.finding, *self.others]))


class Revision(Signed, tag="revision"):
    """A signed change of protected values. It follows their approved revisions, and the closings of their rows."""

    reason: str
    changes: Annotated[list[Change], Meta(min_length=1)]
    findings: list[FindingId] = []
    resolves: dict[FindingId, Resolution] = {}
    staged: list[Key] = []
    """The keys of goldens that the approval installs or removes."""
    receipt: Sha256 | None = None
    """A run of a proposed anchor's target against the oracle."""
    recovery: bool = False
    strict: bool = False
    """It ends a finding whose target and weights remain only together with an approved diagnosis.

    Revisions that were stored without this keep their effect, and the guard accepts no more of them.
    """
    receipts: dict[str, Sha256] = {}
    """In place of `receipt` where several anchors are proposed: the run of each, by the anchor's key."""
    diagnosis: Sha256 | None = None
    """A diagnosis that was signed together with this revision, and that a reviewer decides on together with it."""

    def receipt_for(self, key: Key) -> str | None:
        """Return the ID of the run that backs a proposed anchor."""
        return self.receipts.get(key, self.receipt)


class Review(Signed, tag="review"):
    """An approval or rejection of a diagnosis or revision. It replaces the same signer's reviews that it follows."""

    subject: Sha256
    decision: Literal["approve", "reject"]
    comment: str = ""


AnyEvent = Failure | Passed | Reproduction | Closing | Diagnosis | Revision | Review

E = TypeVar("E", bound=Event, covariant=True)


@dataclass(frozen=True)
class StoredEvent(Generic[E]):
    """An event with its ID and folder. `content` is its JSON as stored, which the ID and the signature cover."""

    id: str
    folder: str
    event: E
    content: dict[str, Any]

    @classmethod
    def of(cls, folder: str, event: Any) -> "StoredEvent[Any]":
        content = plain(event)
        return cls(digest(content), folder, event, content)

    @property
    def path(self) -> str:
        return f"findings/{self.folder}/{self.id}.json"

    @property
    def short(self) -> str:
        return self.id[:12]

    @property
    def message(self) -> bytes:
        return canonical({key: value for key, value in self.content.items() if key != "signature"})

    @property
    def signer(self) -> str:
        return self.event.signature.signer if isinstance(self.event, Signed) and self.event.signature else ""
