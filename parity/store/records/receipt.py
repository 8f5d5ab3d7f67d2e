"""The immutable record of one run. Its digest is its ID."""

from datetime import datetime
from typing import Any, Literal

from parity.store.records.codec import Name, Record, Sha256, digest
from parity.store.records.judgement import Judgement, Verdict
from parity.store.records.kernel_report import KernelReport
from parity.store.records.labels import Label
from parity.store.records.row import Reported, Suite

Scope = Literal["whole", "some-cases", "trial", "outside-image"]
Unknown = Literal["hidden-end", "hidden-token", "no-text", "refused"]
"""Why the token after an output's last is not known, although the engine did nothing wrong."""
NOT_STARTED_HERE = "parity did not start its server"


class StoredScores(Record):
    """`Scores`, with its arrays as little-endian int32 and float32."""

    texts: dict[int, list[int]]
    top_k: int
    top_ids: bytes
    top_logits: bytes
    errors: bytes
    slopes: dict[str, bytes] = {}

    def __post_init__(self) -> None:
        size = 4 * self.top_k * sum(map(len, self.texts.values()))
        if not size or {*map(len, (self.top_ids, self.top_logits, self.errors, *self.slopes.values()))} != {size}:
            raise ValueError("The scores do not match the number of tokens")


class StoredOutput(Record):
    """A trace's output, with its arrays as little-endian int32 and float32."""

    index: int
    ids: list[int]
    top_k: int
    top_ids: bytes
    top_logprobs: bytes
    restarts: list[int] = []
    unknown: Unknown | None = None

    def __post_init__(self) -> None:
        if not len(self.top_ids) == len(self.top_logprobs) == 4 * self.top_k * len(self.ids):
            raise ValueError("The arrays do not match the number of tokens")


class UncommittedRun(Record):
    """The built-in cases of a row whose golden is only reported, and what the engine gave for them."""

    suite: Suite
    outputs: list[StoredOutput]
    scores: StoredScores | None = None


class Source(Record):
    revision: str | None
    dirty: bool
    tree: Sha256
    """A digest of the files' contents, apart from parity's own folders. Committing does not change it."""
    uncommitted: dict[str, str | None] = {}
    """The source files that differed from `revision`, by path in the repository: git's blob ID, or None if deleted."""
    code: Sha256 | None = None
    """Like `tree`, but only of the files whose names show them to be code."""


class PatchEvidence(Record):
    """What was seen of a target's patch while the model decoded."""

    files: list[str]
    """The patch's file, its kernel's candidate and what they imported. `Identity.executables` has their hashes."""
    called: list[str] = []
    """The patch's functions that ran."""
    uncalled: list[str] = []
    """The functions that the patch put into the model, and that never ran."""
    kernel_calls: int = 0
    kernel_matters: bool = False
    """Whether the output changed when the kernel was switched off."""
    emulated: bool = False
    """Whether Triton's interpreter ran."""


class Identity(Record):
    """What ran, as far as the engine can show."""

    platform: Name
    device: dict[str, Any] = {}
    runtime: dict[str, Any] = {}
    executables: dict[str, Sha256] = {}
    artifacts: dict[str, str] = {}
    weights: Literal["verified", "unverified", "wrong"] = "unverified"
    dump: Sha256 | None = None
    patch: PatchEvidence | None = None
    code: dict[str, str] = {}
    """The digest of each file or folder of code that the engine was seen to run, by its path on that machine."""
    unidentified: str | None = None
    """Why parity could not see the engine's code, and so cannot tell later whether it is still the same."""


class Receipt(Record):
    format: int
    row: Name
    target: Name
    created: str
    command: list[str]
    parity: str
    engine: str
    backend: str
    dtype: str
    source: Source | None
    identity: Identity
    environment: dict[str, str]
    inputs: dict[str, Sha256]
    """The digest of each protected value that the verdict rests on: pin, prompts, goldens, and the target's gate."""
    verdict: Verdict
    exit_status: int
    seconds: float
    judgement: Judgement
    outputs: list[StoredOutput]
    """Along the oracle's prefixes."""
    labels: list[str] = []
    partial: bool = False
    """Whether the run left out anything that a plain run checks. Its pass then sets no status and closes no finding."""
    tries: int = 1
    failed_tries: int = 0
    approvals: list[Sha256] = []
    """The approvals of this target's open findings at the time of the run."""
    reported: Reported | None = None
    kernel: KernelReport | None = None
    """A kernel row's finalized report."""
    kind: Name | None = None
    """The row's `kind`, where it has one."""
    abridges: Sha256 | None = None
    """In a short copy that is made for committing, the ID of the whole receipt. The copy has no outputs."""
    scores: StoredScores | None = None
    """The reference's scores of the engine's own text, for an engine that gives only IDs."""
    uncommitted: UncommittedRun | None = None

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created)
        if (self.verdict == "fail") != bool(self.judgement.problems):
            raise ValueError("The verdict does not follow from the problems listed")

    def has_label(self, kind: Label) -> bool:
        return any(Label.of(label) is kind for label in self.labels)

    @property
    def scope(self) -> Scope:
        """How much of its target the run speaks for. Only a pass of the whole counts in the status."""
        if not self.partial:
            return "whole"
        if self.has_label(Label.TRIAL):
            return "trial"
        return "outside-image" if self.has_label(Label.OUTSIDE_IMAGE) else "some-cases"

    @property
    def build(self) -> str:
        """A digest of the software under test. Another machine alone does not change it."""
        ran = self.identity
        return digest([ran.executables, ran.dump, ran.runtime, self.source and self.source.tree])
