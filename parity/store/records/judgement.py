"""What the judge concludes from a run."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import field

from parity.store.records.codec import Record
from parity.store.records.quantization import Quality

Verdict = Literal["pass", "fail", "not-run"]
Against = Literal["oracle", "anchor", "reference"]
CauseName = Literal[
    "norm-epsilon",
    "rope-theta",
    "activation",
    "prompt-tokens",
    "sampler",
    "layer",
    "attention-scale",
    "logit-scale",
    "precision",
    "head-mapping",
    "decode-path",
    "kv-boundary",
    "batching",
    "request-state",
    "non-finite",
    "stopping",
    "moe-routing",
    "rope-scaling",
    "sliding-window",
    "soft-cap",
    "qk-norm",
    "attention-sinks",
    "chunked-prefill",
    "prefix-cache",
    "chat-template",
    "detokenizer",
    "truncation",
    "speculation",
    "image-input",
    "unfaithful",
    "weights",
    "artifact",
    "runtime",
    "rounding",
    "unknown",
]
"""The names that `explain` gives to causes."""
Blame = Literal["product", "artifact", "anchor", "contract", "environment"]
StageName = Literal["model", "chat", "sampling", "load", "images"]


@dataclass(frozen=True, slots=True)
class Cause:
    cause: CauseName
    summary: str
    """What is wrong, in a line that can stand in a diagnosis."""
    evidence: str
    where: str | None = None
    blame: Blame = "product"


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
    """A value against its limit, at the place where it came closest.

    Beside measured noise both are evidence: a correct engine reaches a value of 4 once in 10,000 runs.
    """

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


class ReferenceMargin(Record):
    """What the float32 reference says of a divergence from a golden that has only IDs. Values are in nats."""

    target: str
    """The target that chose `actual`, which may be another than the one that ran."""
    prompt: int
    position: int
    expected: int
    actual: int
    margin: float
    """How far `expected` is above `actual`. It is negative if the reference prefers `actual`."""
    gap: float
    """How far the lower of the two is below the reference's best token."""
    dtype: str
    limit: float
    """The widest gap that rounding in `dtype` can overturn at this position."""
    expected_text: str | None = None
    actual_text: str | None = None

    @property
    def is_rounding(self) -> bool:
        return self.gap <= self.limit


class Exhibit(Record):
    """A reply to look at, token by token."""

    where: str
    prompt: str
    """The end of its prompt."""
    pieces: list[str]
    surprise: list[float | None]
    """For each piece, how many nats less likely it is than a certain token. None where it was left out."""
    impossible: list[int] = []
    """The pieces that the model could not have written."""


class Picture(Record):
    caption: str
    url: str
    """A data URI."""


class Stage(Record):
    """The result of one stage of a check, or of an audit or a soak."""

    verdict: Literal["pass", "fail", "not-run", "not-applicable"]
    summary: str = ""
    """What was judged, or else why nothing was."""
    causes: list[Cause] = []
    notes: list[str] = []
    would_catch: list[CaughtFault] = []
    figures: dict[str, Any] = {}
    """Counts and bounds, under the keys that the result's JSON gives them."""
    exhibits: list[Exhibit] = []
    evidence: list[tuple[int, float]] = []
    """After so many tokens, the share of its limit that the evidence of a fault had reached."""
    pictures: list[Picture] = []
    """For a fault of the images, what the model should see and what fits the engine."""


def stage_case(name: str) -> str:
    """Return what stands for a stage in a problem's `case`. No case can be called that."""
    return f"stage {name}"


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
    own_limits: bool = False
    """Whether the target sets limits by hand, in place of those that follow from the reference's noise."""
    quality: Quality | None = None
    """What quantization costs, for a quantized target."""
    tokens_for_sharper_verdict: str | None = field(default=None, name="sharper")
    """For a pass from IDs alone, how many tokens a sharper verdict would need."""
    margins: list[ReferenceMargin] = []
    uncommitted: "Judgement | None" = None
    """That of the built-in cases, against a reference computed for this run. Its problems are also in `problems`."""
    allowances: list[str] = []
    """What this engine was allowed beyond the reference's noise."""
    stages: dict[str, Stage] = {}
    """Empty where only the model's arithmetic was judged. A stage that failed has its causes in `problems` too."""

    @property
    def stage_causes(self) -> list[Cause]:
        """The causes that a failed stage has found by itself. Those of a failure against the oracle take `explain`."""
        return [cause for stage in self.stages.values() for cause in stage.causes]

    @property
    def cases(self) -> dict[str, Verdict]:
        failed = {problem.case for problem in self.problems}
        prompts = self.prompts + (self.uncommitted.prompts if self.uncommitted else [])
        otherwise: Verdict = "not-run" if self.inconclusive else "pass"
        return {result.case: "fail" if {result.case, None} & failed else otherwise for result in prompts}

    @property
    def drift(self) -> float | None:
        """The drift of the case that drifts most, in nats. None without log-probabilities."""
        by_case: dict[str, list[float]] = {}
        for result in self.prompts:
            if result.drift is not None:
                by_case.setdefault(result.case, []).extend([result.drift] * result.judged)
        return max((math.hypot(*each) / math.sqrt(len(each)) for each in by_case.values() if each), default=None)
