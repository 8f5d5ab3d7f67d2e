"""What a job is asked to do, and what measuring it gives."""

from dataclasses import dataclass, field
from pathlib import Path

from parity.store.records.judgement import Judgement, Verdict
from parity.store.records.kernel_report import KernelReport, TrialOptions
from parity.store.records.receipt import Identity, StoredOutput, StoredScores, UncommittedRun
from parity.store.records.row import Backend


@dataclass(frozen=True, slots=True)
class StageOptions:
    """How the stages of a check, or a soak, are run."""

    seed: int | None = None
    """For the prompts and the traffic. By default every run draws another."""
    reference_backend: Backend = "cpu"
    where_they_apply: bool = False
    """Whether a stage may be left out because the server lacks its route. Otherwise that is inconclusive."""
    reproducer: Path | None = None
    minutes: float | None = None
    """How long a soak lasts, in place of a number of requests."""
    transcripts: Path | None = None
    """Where a soak keeps its transcripts."""
    ends_on_interrupt: bool = False
    """Whether Ctrl-C ends a soak with the verdict so far."""


@dataclass(frozen=True, slots=True)
class RunOptions:
    """The options of a command that bear on how each of its jobs runs."""

    command: list[str] = field(default_factory=list)
    """How parity was called, for the receipt."""
    weights: Path | None = None
    cases: list[str] = field(default_factory=list)
    """The cases to run. An empty list means all of the target's."""
    repeat: int = 1
    runtime: str | None = None
    """The name of the image to run in."""
    profile: bool = False
    trial: TrialOptions = field(default_factory=TrialOptions)
    build: bool = True
    """Whether the target's `build` command has yet to run."""
    profiler: list[str] = field(default_factory=list)
    """For a kind of row that starts its own processes, the command to put before the one that is to be profiled."""
    engine_folder: Path | None = None
    """Where the engine's program starts and its paths begin, if that is not the workspace."""
    stages: StageOptions = field(default_factory=StageOptions)


@dataclass(frozen=True, slots=True)
class Measurement:
    """What ran and how it was judged. The pipeline adds the sources, inputs and times to make a receipt."""

    identity: Identity
    judgement: Judgement
    outputs: list[StoredOutput] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    can_pass: bool = True
    """False where even a run without problems is no pass, such as somebody else's report. A label says why."""
    partial: bool = False
    """True where a pass would not count for the whole target."""
    tries: int = 1
    failed_tries: int = 0
    report: KernelReport | None = None
    new_inputs: dict[str, str] = field(default_factory=dict)
    """The digest of each golden that this run had to make first, by its key."""
    scores: StoredScores | None = None
    uncommitted: UncommittedRun | None = None

    @property
    def verdict(self) -> Verdict:
        if self.judgement.problems:
            return "fail"
        return "pass" if self.can_pass and not self.judgement.inconclusive else "not-run"
