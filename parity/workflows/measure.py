"""Running one target of a model row and judging it. Nothing here writes to the workspace."""

import time
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from parity import __version__
from parity.engines.base import Engine, Job
from parity.engines.follow import follow
from parity.engines.registry import engine_for, plugin_hashes
from parity.errors import CANNOT_RUN, FAILED, OK, CannotRun, EngineFailure, unknown
from parity.host.machine import environment
from parity.judge.limits import gate_of
from parity.judge.verdict import Anchored, judge
from parity.schema.codec import FORMAT, now
from parity.schema.golden import Golden
from parity.schema.kernel import TrialOptions
from parity.schema.oracle import Oracle
from parity.schema.receipt import Identity, Judgement, Problem, Receipt, Verdict
from parity.schema.row import Row, Suite, Target
from parity.schema.trace import Trace
from parity.workflows.texts import with_texts
from parity.workspace.anchors import read_anchor
from parity.workspace.goldens import anchor_path
from parity.workspace.items import Items, inputs_of
from parity.workspace.oracles import read_oracle
from parity.workspace.protected import row_items
from parity.workspace.root import Workspace
from parity.workspace.rows import row_path, target_of
from parity.workspace.source import SourceTree
from parity.workspace.suites import read_suite

EXIT_STATUS = {"pass": OK, "fail": FAILED, "not-run": CANNOT_RUN}


@dataclass(frozen=True, slots=True)
class RunOptions:
    command: list[str] = field(default_factory=list)
    """How parity was called, for the receipt."""
    weights: Path | None = None
    cases: list[str] = field(default_factory=list)
    repeat: int = 1
    runtime: str | None = None
    resume: bool = False
    profile: bool = False
    kernel: TrialOptions = field(default_factory=TrialOptions)
    build: bool = True
    """Whether the job runs the target's `build` command first. It need not where the caller just has."""


@dataclass(frozen=True, slots=True)
class LoadedTarget:
    """A target with everything that judging it takes, read at one moment."""

    workspace: Workspace
    row_name: str
    row: Row
    target_name: str
    target: Target
    suite: Suite
    oracle: Oracle
    items: Items
    proposed: Golden | None = None
    """An anchor on trial, in place of the committed one."""

    @classmethod
    def read(cls, workspace: Workspace, row_name: str, row: Row, target_name: str) -> "LoadedTarget":
        target, suite = target_of(row, row_name, target_name), read_suite(workspace, row)
        oracle = read_oracle(workspace, row_name, row, suite)
        return cls(workspace, row_name, row, target_name, target, suite, oracle, row_items(workspace, row_name, row))

    def prompts(self, cases: list[str] | None = None) -> list[int]:
        """The indices of this target's prompts, or of those in some cases."""
        own = self.target.cases or list(self.row.cases)
        for case in cases or ():
            if case not in self.row.cases:
                raise unknown("case", case, self.row.cases, row_path(self.row_name))
        chosen = set(cases or own) & set(own)
        return [index for index, prompt in enumerate(self.oracle.golden.prompts) if prompt.case in chosen]

    def engine(self, weights: Path | None = None) -> Engine:
        kind = engine_for(self.target, f"{row_path(self.row_name)}: [targets.{self.target_name}]")
        return kind(self.job(weights))

    def job(self, weights: Path | None = None) -> Job:
        golden, count = self.oracle.golden, len(self.prompts())
        return Job(self.workspace, self.row.model, self.target, count, golden.eos_ids, golden.vocab_size, weights)

    def anchor(self, platform: str) -> Golden | None:
        if self.proposed:
            return self.proposed
        if not self.workspace.has(path := anchor_path(self.row_name, self.target_name, platform)):
            return None
        exact = gate_of(self.target, self.oracle) == "exact"
        return read_anchor(self.workspace, path, self.row_name, self.oracle.golden, exact=exact)


def measure(subject: LoadedTarget, options: RunOptions, engine: Engine | None = None) -> Receipt:
    """`engine` takes the place of the target's own."""
    workspace, target = subject.workspace, subject.target
    engine, asked = engine or subject.engine(options.weights), subject.prompts(options.cases)
    gate_of(target, subject.oracle)
    if not asked:
        raise CannotRun(f"this target does not run the case {', '.join(options.cases)}.")
    sources, started = SourceTree(workspace), time.perf_counter()
    sources.describe(target.sources)  # a pattern that matches nothing is reported before a long run
    tries = _tries(subject, engine, asked, options.repeat)
    failures = [each for each in tries if each[1].problems]
    trace, judgement = (failures or [each for each in tries if each[1].inconclusive] or tries)[0]
    identity = engine.identity()
    identity = replace(identity, executables=identity.executables | plugin_hashes(workspace, target.engine))
    # Somebody else's report can show a failure, but it is no run of ours.
    verdict: Verdict = "fail" if failures else "not-run" if target.reported or judgement.inconclusive else "pass"
    return Receipt(
        format=FORMAT,
        row=subject.row_name,
        target=subject.target_name,
        created=now(),
        command=options.command,
        parity=__version__,
        engine=target.engine,
        backend=target.backend,
        dtype=target.dtype,
        source=sources.describe_run(target.sources),
        identity=identity,
        environment=environment(),
        inputs=inputs_of(subject.items, subject.row_name, subject.target_name, identity.platform),
        verdict=verdict,
        exit_status=EXIT_STATUS[verdict],
        seconds=round(time.perf_counter() - started, 3),
        judgement=with_texts(judgement, workspace, subject.row.model, options.weights),
        outputs=[output.stored(index) for index, output in sorted(trace.outputs.items())],
        labels=labels_of(subject, identity, judgement),
        partial=asked != subject.prompts(),
        tries=len(tries),
        failed_tries=len(failures),
        reported=target.reported,
    )


def _tries(subject: LoadedTarget, engine: Engine, asked: list[int], repeat: int) -> list[tuple[Trace, Judgement]]:
    oracle, label = subject.oracle, f"{subject.row_name} {subject.target_name}"
    prompts = oracle.golden.prompts
    walks: list[tuple[Trace, Anchored | None]] = []
    problems: list[Problem] = []
    try:
        with engine:
            problems += engine.check_prompts({index: prompts[index] for index in asked})
            for _ in range(repeat):
                walks.append((trace := follow(engine, prompts, asked, label), None))
                if anchor := subject.anchor(engine.identity().platform):
                    same = all(anchor.prompts[index].ids == prompts[index].ids for index in asked)
                    along_anchor = trace if same else follow(engine, anchor.prompts, asked, label)
                    walks[-1] = trace, Anchored(anchor, along_anchor)
            engine.finish()
    except EngineFailure as failure:
        problems.append(Problem(failure.code, str(failure)))
    except CannotRun as error:
        # Once an engine has answered, "could not run" would hide whatever it has got wrong so far.
        if not (walks or problems):
            raise
        problems.append(Problem("crash", str(error)))
    judged = []
    for trace, anchored in walks or [(Trace(asked), None)]:
        trace.problems[:0] = problems
        judged.append((trace, judge(oracle, subject.target, trace, anchored, needs_logprobs=engine.gives_logprobs)))
    return judged


def labels_of(subject: LoadedTarget, identity: Identity, judgement: Judgement) -> list[str]:
    """What a reader must know before trusting the verdict."""
    golden, anchors = subject.oracle.golden, f"anchor:{subject.row_name}/{subject.target_name}/"
    labels = {
        "synthetic weights": subject.row.model.seeded,
        "reported, not reproduced here": subject.target.reported,
        f"{golden.origin} golden": golden.origin != "captured",
        "IDs only": not any(check.name == "drift" for check in judgement.checks)
        and any(each.judged for each in judgement.prompts),
        "weights unverified": identity.weights == "unverified",
        "device unverified": subject.target.backend != "cpu" and "type" not in identity.device and not identity.dump,
        f"no anchor for {identity.platform}: judged against the oracle alone": judgement.against == "oracle"
        and any(key.startswith(anchors) for key in subject.items),
    }
    return [label for label, applies in labels.items() if applies] + judgement.caveats
