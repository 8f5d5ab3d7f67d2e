"""Decoding a model row's prompts with one target's engine, and judging what it gives."""

import dataclasses
from dataclasses import dataclass

from msgspec.structs import replace

from parity.engines.base import Engine, Job, SetupMistake
from parity.engines.follow import follow
from parity.engines.registry import engine_for, plugin_hashes
from parity.engines.transcripts.images import image_urls
from parity.errors import BadInput, CannotRun, EngineFailure, unknown
from parity.judge.limits import gate_of
from parity.judge.verdict import Anchored, judge
from parity.kernels.patches.proof import patch_labels, why_unproven
from parity.reference.dequantized.model import WrongFiles, reference_for
from parity.reference.model import Reference
from parity.run.own_text import add_scores, decode_freely, should_score
from parity.run.quantized import quantized_golden
from parity.store.host.console import note
from parity.store.records.golden import Golden
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement, Problem
from parity.store.records.labels import Label
from parity.store.records.oracle import Oracle
from parity.store.records.receipt import Identity
from parity.store.records.row import Limits, Target
from parity.store.records.trace import Trace
from parity.store.workspace.goldens import anchor_path, read_anchor
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import read_oracle
from parity.store.workspace.quantized import as_loaded, read_quantized
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import row_path
from parity.store.workspace.suites import read_suite
from parity.store.workspace.token_texts import with_texts


@dataclass(frozen=True, slots=True)
class LoadedTarget:
    """A model row's target, with the oracle that it is judged against."""

    job: JobSpec
    oracle: Oracle
    """For a quantized target, its own golden. Until its first run has made that, the row's oracle."""
    proposed_anchor: Golden | None = None
    """An anchor that is being tried, in place of the committed one."""
    cases_with_images: frozenset[str] = frozenset()

    @classmethod
    def load(cls, job: JobSpec) -> "LoadedTarget":
        tree = job.goldens_from or job.workspace
        suite = read_suite(tree, job.row)
        oracle = read_oracle(tree, job.row_name, job.row, suite)
        if job.target.is_quantized:
            oracle = read_quantized(tree, job.row_name, job.target_name, job.target, oracle.golden) or oracle
        with_images = (case for case, prompts in suite.items() if any(image_urls(each.messages) for each in prompts))
        return cls(job, oracle, cases_with_images=frozenset(with_images))

    @property
    def target(self) -> Target:
        return self.job.target

    @property
    def goldens(self) -> Workspace:
        return self.job.goldens_from or self.job.workspace

    def prompts(self, cases: list[str] | None = None) -> list[int]:
        """Return the indices of the target's prompts in the oracle, or only of those in some cases."""
        row = self.job.row
        for case in cases or ():
            if case not in row.cases:
                raise unknown("case", case, row.cases, row_path(self.job.row_name))
        own = self.target.cases or list(row.cases)
        chosen = set(cases or own) & set(own)
        return [index for index, prompt in enumerate(self.oracle.golden.prompts) if prompt.case in chosen]

    def engine(self) -> Engine:
        """Return the target's engine, not yet started."""
        return engine_for(self.target, self.job.table)(self.engine_job())

    def reference(self) -> Reference:
        """Return the reference that this target is held to, not yet started."""
        return reference_for(self.job)

    def engine_job(self) -> Job:
        job, golden, count = self.job, self.oracle.golden, len(self.prompts())
        files = golden.quantization.files if golden.quantization else {}
        pin, target = as_loaded(job.engine_workspace, job.row.model, self.target, files)
        weights = job.options.weights if pin is job.row.model else None
        return Job(job.engine_workspace, pin, target, count, golden.eos_ids, golden.vocab_size, weights)

    def anchor(self, platform: str) -> Golden | None:
        if self.proposed_anchor:
            return self.proposed_anchor
        path = anchor_path(self.job.row_name, self.job.target_name, platform)
        if not self.goldens.has(path):
            return None
        exact = gate_of(self.target, self.oracle) == "exact"
        return read_anchor(self.goldens, path, self.job.row_name, self.oracle.golden, exact=exact)


def measure(loaded: LoadedTarget, engine: Engine | None = None) -> Measurement:
    """Decode and judge as many times as the job asks. `engine` takes the place of the target's own."""
    if not loaded.target.is_quantized:
        return _measure(loaded, engine)
    if loaded.proposed_anchor and not loaded.oracle.golden.quantization:
        raise BadInput(f"{loaded.job} has no golden yet to hold an anchor to. Run the target first.")
    loaded.engine()  # a mistake in its settings is refused before a long capture
    try:
        golden, new_inputs = quantized_golden(loaded.job, loaded.oracle)
    except WrongFiles as wrong:
        identity = Identity(loaded.target.platform or loaded.target.backend, artifacts=wrong.hashes, weights="wrong")
        return Measurement(identity, Judgement("calibrated", "oracle", [], wrong.problems))
    measured = _measure(dataclasses.replace(loaded, oracle=golden), engine)
    return dataclasses.replace(measured, new_inputs=new_inputs)


def _measure(loaded: LoadedTarget, engine: Engine | None) -> Measurement:
    job, target, options = loaded.job, loaded.target, loaded.job.options
    engine, asked = engine or loaded.engine(), loaded.prompts(options.cases)
    gate_of(target, loaded.oracle)  # a gate that this oracle cannot support is refused before the engine starts
    _check_dtype(loaded.oracle.golden, target)
    if not asked:
        raise CannotRun(f"this target does not run the case {', '.join(options.cases)}.")
    tries = _judged(loaded, engine, _decode(loaded, engine, asked))
    failures = [each for each in tries if each[1].problems]
    trace, judgement = (failures or [each for each in tries if each[1].inconclusive] or tries)[0]
    made_for = loaded.oracle.golden.quantization
    judgement = replace(judgement, own_limits=target.limits != Limits(), quality=made_for and made_for.quality)
    identity = engine.identity()
    identity = replace(identity, executables=identity.executables | plugin_hashes(job.workspace, target))
    if not judgement.problems and (unproven := why_unproven(target, identity)):
        judgement = replace(judgement, inconclusive=unproven)
    return Measurement(
        identity,
        with_texts(judgement, job.workspace, job.row.model, options.weights),
        outputs=[output.stored(index) for index, output in sorted(trace.outputs.items())],
        labels=labels_of(loaded, identity, judgement),
        can_pass=not target.reported,
        partial=asked != loaded.prompts(),
        tries=len(tries),
        failed_tries=len(failures),
        scores=trace.scores.stored() if trace.scores else None,
    )


def _judged(
    loaded: LoadedTarget, engine: Engine, tries: list[tuple[Trace, Anchored | None]]
) -> list[tuple[Trace, Judgement]]:
    """Judge each try, once the reference has scored the texts of those that gave a whole answer."""

    def each_judged() -> list[tuple[Trace, Judgement]]:
        return [(trace, _judgement(loaded, engine, trace, anchored)) for trace, anchored in tries]

    try:
        if unscored := [trace for trace, _ in tries if trace.texts and not trace.problems]:
            add_scores(loaded.reference(), loaded.oracle, unscored)
    except CannotRun as error:
        # "Could not run" would hide a failure that shows even without the scores.
        if not any(judgement.problems for _, judgement in each_judged()):
            raise
        note(f"warning: {error}")
    return each_judged()


def _judgement(loaded: LoadedTarget, engine: Engine, trace: Trace, anchored: Anchored | None = None) -> Judgement:
    runtime = engine.identity().runtime
    target = loaded.target.as_shown(runtime)
    trace.speculative = runtime.get("speculative") is True
    return judge(loaded.oracle, target, trace, anchored, needs_logprobs=engine.gives_logprobs)


def _decode(loaded: LoadedTarget, engine: Engine, asked: list[int]) -> list[tuple[Trace, Anchored | None]]:
    """Return each try's trace along the oracle and, where the target has an anchor here, along the anchor."""
    prompts, label = loaded.oracle.golden.prompts, str(loaded.job)
    tries: list[tuple[Trace, Anchored | None]] = []
    problems: list[Problem] = []

    def has_failed(trace: Trace) -> bool:
        return bool(problems or _judgement(loaded, engine, trace).problems)

    try:
        with engine:
            problems += engine.check_prompts({index: prompts[index] for index in asked})
            is_scored = should_score(loaded.job, loaded.oracle, engine, asked)
            for _ in range(loaded.job.options.repeat):
                if is_scored:
                    trace = decode_freely(engine, prompts, asked, label)
                else:
                    trace = follow(engine, prompts, asked, label, has_failed)
                tries.append((trace, None))
                if anchor := loaded.anchor(engine.identity().platform):
                    same = all(anchor.prompts[index].ids == prompts[index].ids for index in asked)
                    # An engine that has left its anchor has failed.
                    along = trace if same else follow(engine, anchor.prompts, asked, label, lambda _: True)
                    tries[-1] = trace, Anchored(anchor, along)
            engine.finish()
    except EngineFailure as failure:
        problems.append(Problem(failure.code, str(failure)))
    except CannotRun as error:
        # Once an engine has answered, "could not run" would hide whatever it has got wrong so far.
        if not (tries or problems):
            raise
        if tries and isinstance(error, SetupMistake):
            tries[-1][0].refusal = str(error)
        else:
            problems.append(Problem("crash", str(error)))
    tries = tries or [(Trace(asked), None)]
    for trace, _ in tries:
        trace.problems[:0] = problems
    return tries


def labels_of(loaded: LoadedTarget, identity: Identity, judgement: Judgement) -> list[str]:
    """Return what a reader must know before trusting the verdict."""
    job = loaded.job
    other_anchors = loaded.goldens.list(anchor_path(job.row_name, job.target_name, "").rpartition("/")[0])
    beyond = loaded.oracle.golden.edges_beyond(loaded.prompts())
    applies = {
        Label.SYNTHETIC_WEIGHTS.text(): job.row.model.seeded,
        Label.REPORTED.text(): job.target.reported,
        **dict.fromkeys(_origin_labels(loaded.oracle.golden), True),
        Label.EDGES_NOT_REACHED.text(" or ".join(map(str, beyond))): beyond,
        Label.IDS_ONLY.text(): judgement.drift is None and any(each.judged for each in judgement.prompts),
        Label.IMAGES_LEFT_OUT.text(): "images" not in (job.target.stages or ())
        and any(each.case in loaded.cases_with_images for each in judgement.prompts),
        Label.UNCOMMITTED.text(): judgement.uncommitted,
        Label.WEIGHTS_UNVERIFIED.text(): identity.weights == "unverified",
        Label.DEVICE_UNVERIFIED.text(): job.target.backend != "cpu"
        and not ("type" in identity.device or identity.dump),
        Label.NO_ANCHOR.text(identity.platform): judgement.against == "oracle" and other_anchors,
    }
    return [label for label in applies if applies[label]] + patch_labels(job.target, identity) + judgement.caveats


def _origin_labels(golden: Golden) -> list[str]:
    labels = [Label.INCOMPLETE_ORACLE.text(", ".join(golden.lacks))] if golden.lacks else []
    if golden.origin == "trusted":
        made_with = (str(golden.made_with.get(key)) for key in ("target", "engine", "dtype"))
        return [Label.TRUSTED_ORACLE.text(*made_with), *labels]
    return labels if golden.origin == "captured" else [Label.GOLDEN_ORIGIN.text(golden.origin), *labels]


def _check_dtype(golden: Golden, target: Target) -> None:
    """Refuse a target that rounds otherwise than the trusted one, since it would fail for that alone."""
    dtype = golden.made_with.get("dtype")
    has_limits = target.dtype in (dtype, *golden.noise) or target.limits.drift or target.limits.gap
    if golden.origin == "trusted" and not has_limits:
        raise BadInput(
            f"this row's oracle comes from a target in {dtype}, so it has no limits for {target.dtype}. "
            f'Run the target in {dtype}, or give it `gate = "calibrated"` and limits of its own.'
        )
