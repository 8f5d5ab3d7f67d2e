"""The immutable record of one run. Its digest is its ID."""

from datetime import datetime
from typing import Any, Literal

from parity.schema.codec import Name, Record, Sha256, digest
from parity.schema.row import Reported

Verdict = Literal["pass", "fail", "not-run"]
Against = Literal["oracle", "anchor", "reference"]


class Problem(Record):
    """One reason for a failure. Without a case it concerns the whole run."""

    code: str
    message: str
    case: str | None = None
    prompt: int | None = None
    position: int | None = None


class Divergence(Record):
    position: int
    expected: int | None
    actual: int | None
    expected_text: str | None = None
    actual_text: str | None = None
    context: str = ""
    margin: float | None = None
    """Nats between the two tokens."""
    margin_from: Literal["oracle", "engine", "bound", "imported"] | None = None
    closeness: Literal["tie", "near-tie", "clear"] | None = None


class PromptResult(Record):
    index: int
    case: str
    positions: int
    judged: int
    divergences: list[Divergence] = []
    drift: float | None = None

    @property
    def first(self) -> Divergence | None:
        return self.divergences[0] if self.divergences else None


class Check(Record):
    """A measured value against its limit, at the place where it came closest."""

    name: str
    value: float
    limit: float
    where: str = ""

    @property
    def used(self) -> float:
        return self.value / self.limit


class CaughtFault(Record):
    """A planted fault that the gate caught under the conditions of a real run."""

    fault: str
    text: str
    """The fault in words, such as "RoPE theta off by 12%"."""
    size: float | None = None
    """The smallest relative change that was caught, for a fault that has a size."""


class Judgement(Record):
    gate: Literal["exact", "calibrated", "contract"]
    against: Against
    prompts: list[PromptResult]
    problems: list[Problem] = []
    checks: list[Check] = []
    inconclusive: str | None = None
    """Why a run in which nothing failed is still no pass: it could not have told right from wrong."""
    would_catch: list[CaughtFault] = []
    caveats: list[str] = []
    """What limited the judging, such as fewer log-probabilities than were asked for. Each becomes a label."""

    @property
    def cases(self) -> dict[str, Verdict]:
        failed = {problem.case for problem in self.problems}
        return {result.case: "fail" if {result.case, None} & failed else "pass" for result in self.prompts}


class StoredOutput(Record):
    """A trace's output, with its arrays as little-endian int32 and float32."""

    index: int
    ids: list[int]
    top_k: int
    top_ids: bytes
    top_logprobs: bytes
    restarts: list[int] = []

    def __post_init__(self) -> None:
        if not len(self.top_ids) == len(self.top_logprobs) == 4 * self.top_k * len(self.ids):
            raise ValueError("The arrays do not match the number of tokens")


class Source(Record):
    revision: str | None
    dirty: bool
    tree: Sha256
    """A digest of the files' contents, apart from parity's own folders. Committing does not change it."""
    uncommitted: dict[str, str | None] = {}
    """The source files that differed from `revision`, by path in the repository: git's blob ID, or None if deleted."""


class Identity(Record):
    """What ran, as far as the engine can show."""

    platform: Name
    device: dict[str, Any] = {}
    runtime: dict[str, Any] = {}
    executables: dict[str, Sha256] = {}
    artifacts: dict[str, str] = {}
    weights: Literal["verified", "unverified", "wrong"] = "unverified"
    dump: Sha256 | None = None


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
    """Only some of the target's cases ran."""
    tries: int = 1
    failed_tries: int = 0
    approvals: list[Sha256] = []
    """The approvals of this target's open findings at the time of the run."""
    reported: Reported | None = None
    kernel: dict[str, Any] | None = None
    """A kernel row's finalized report."""

    def __post_init__(self) -> None:
        datetime.fromisoformat(self.created)
        if (self.verdict == "fail") != bool(self.judgement.problems):
            raise ValueError("The verdict does not follow from the problems listed")

    @property
    def build(self) -> str:
        """A digest of the software under test. Another machine alone does not change it."""
        ran = self.identity
        return digest([ran.executables, ran.dump, ran.runtime, self.source and self.source.tree])
