"""Running a target's stages in order, and making one measurement of them. A new stage is a line in `STAGES`."""

import dataclasses
import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from parity.engines.base import Job
from parity.engines.registry import engine_for
from parity.engines.servers.engine import ServerEngine
from parity.engines.servers.served import pinned_config
from parity.engines.transcripts.images import takes_images
from parity.engines.transcripts.spelling import LeftOut
from parity.errors import CannotRun, EngineFailure, ParityError
from parity.judge.constants import FALSE_ALARMS
from parity.reference.dequantized.model import DequantizedReference, WrongFiles, reference_for
from parity.run.measure import LoadedTarget, measure
from parity.run.uncommitted import has_only_reported_ids, measure_with_built_in
from parity.store.host.console import note, step
from parity.store.records.job import Measurement
from parity.store.records.judgement import Cause, Judgement, Problem, Stage, StageName, stage_case
from parity.store.records.labels import Label
from parity.store.records.receipt import Identity
from parity.store.records.row import Target
from parity.store.workspace.job import JobSpec
from parity.store.workspace.quantized import as_loaded, hashes_of, locate

if TYPE_CHECKING:
    from parity.reference.transcripts.scorer import Scorer
    from parity.run.stages.session import Session, StageOutcome

STAGES = {
    "model": "parity.run.stages.sampling:check_model_by_text",
    "chat": "parity.run.stages.chat:check_chat",
    "sampling": "parity.run.stages.sampling:check_sampling",
    "load": "parity.run.stages.load:check_load",
    "images": "parity.run.stages.images:check_images",
    "soak": "parity.run.stages.load:soak",
}
"""Each is imported when it runs, since it needs torch. The one for `model` serves only where there are no tokens."""
_SHARE_OF_BUDGET = 0.1 / len(STAGES)
KEY_VARIABLE = "PARITY_API_KEY"
"""The variable that holds a server's key, if no other is named. No other program's key is ever sent unasked."""


def stages_of(target: Target) -> list[str]:
    """Return the target's stages in the order in which they run."""
    chosen = [name for name in get_args(StageName) if name in (target.stages or ["model"])]
    return chosen + ["soak"] * bool(target.soak)


def uses_oracle(target: Target) -> bool:
    return "model" in stages_of(target) and not target.text_only


def measure_stages(job: JobSpec, names: list[str] | None = None) -> Measurement:
    """Run a target's stages, or those in `names`, up to the first that fails."""
    target = job.target
    if not (names or target.stages or target.soak or target.text_only):
        return _against_oracle(job)
    names, stages, measured = names or stages_of(target), {}, None
    if "model" in names and not target.text_only:
        measured = _against_oracle(job)
        if job.options.cases and len(names) > 1:
            return dataclasses.replace(measured, partial=True)
        stages["model"] = Stage(measured.verdict, (measured.judgement.inconclusive or "").rstrip("."))
    if "images" in names and _takes_only_text(job):
        stages = {"images": Stage("not-applicable", "the model takes no images")} | stages
    waiting, kind = [name for name in names if name not in stages], engine_for(target, job.table)
    if not issubclass(kind, ServerEngine):
        stages |= dict.fromkeys(waiting, Stage("not-applicable", "the engine is no server"))
    elif measured and measured.judgement.problems:
        stages["model"] = Stage("fail", notes=_reproduce_model(job, kind))
    elif waiting:
        with _session(job, kind, is_vetted=bool(measured)) as session:
            _run_on_server(session, waiting, stages)
        measured = measured or bare_measurement(session.engine.identity())
    failed = next((name for name, stage in stages.items() if stage.verdict == "fail"), None)
    stages = {name: stages.get(name) or Stage("not-run", f"the stage {failed} has failed") for name in names}
    return with_stages(measured or bare_measurement(Identity(target.platform or target.backend)), stages)


def _takes_only_text(job: JobSpec) -> bool:
    config = pinned_config(Job(job.engine_workspace, job.row.model, job.target, weights=job.options.weights))
    return bool(config) and not takes_images(config)


def _against_oracle(job: JobSpec) -> Measurement:
    loaded = LoadedTarget.load(job)
    return measure_with_built_in(loaded) if has_only_reported_ids(loaded) else measure(loaded)


def _engine_job(job: JobSpec) -> Job:
    """Return the engine's job without a golden. It is held to the quantized files as they are now."""
    workspace, pin, target = job.engine_workspace, job.row.model, job.target
    files = (
        hashes_of(workspace, locate(workspace, target.quantized), trust_remote_code=pin.trust_remote_code)
        if target.quantized
        else {}
    )
    pin, target = as_loaded(workspace, pin, target, files)
    return Job(workspace, pin, target, weights=job.options.weights if pin is job.row.model else None)


@contextmanager
def started_scorer(job: JobSpec, target: Target, *, is_vetted: bool = False) -> Iterator["Scorer"]:
    """Yield a scorer for an engine that rounds as `target` does. Raise WrongFiles for unfaithful quantized weights."""
    from parity.reference.transcripts.scorer import Scorer

    reference = reference_for(job, job.options.stages.reference_backend)
    reference.sees_images = True
    try:
        if (
            isinstance(reference, DequantizedReference)
            and not is_vetted
            and (problems := reference.compare_with_pin()[0])
        ):
            raise WrongFiles(problems, {})
        reference.start()
        yield Scorer(reference, target)
    finally:
        reference.stop()


@contextmanager
def _session(job: JobSpec, kind: type[ServerEngine], *, is_vetted: bool) -> Iterator["Session"]:
    from parity.run.stages.session import Session

    seed = job.options.stages.seed
    with kind(_engine_job(job)) as engine, ExitStack() as until_done:
        scorer = started_scorer(job, job.target.as_shown(engine.identity().runtime), is_vetted=is_vetted)
        seed = random.randrange(10**9) if seed is None else seed
        yield Session(job, engine, lambda: until_done.enter_context(scorer), seed, _SHARE_OF_BUDGET * FALSE_ALARMS)


def _run_on_server(session: "Session", names: list[str], stages: dict[str, Stage]) -> None:
    """Add each stage's result to those that `stages` already has."""
    for name in names:
        session.passed = [each for each, stage in stages.items() if stage.verdict == "pass"]
        if session.passed and session.passed[-1] == list(stages)[-1]:
            note(f"passed the stage {session.passed[-1]}")
        outcome = _outcome(session, name)
        stage = stages[name] = replace(outcome.stage, figures=outcome.stage.figures | {"seed": session.seed})
        if stage.verdict != "fail":
            continue
        stage.notes.extend(_reproduced(session, outcome, stage.causes[0].summary))
        if name == "model" and stage.causes[0].cause == "chat-template" and "chat" in names:
            stages |= {"model": Stage("not-run", "the server has only a chat route, and that is wrong"), "chat": stage}
        return


def _reproduce_model(job: JobSpec, kind: type[ServerEngine]) -> list[str]:
    """Write a script for a failure against the oracle, if one is wanted. It takes some replies to build on."""
    if not (path := job.options.stages.reproducer):
        return []
    try:
        with _session(job, kind, is_vetted=True) as session:
            return _reproduced(session, _outcome(session, "model"), "the model is computed wrongly")
    except ParityError as error:
        return [f"wrote no {path}: {error}"]


def _outcome(session: "Session", name: str) -> "StageOutcome":
    from parity.run.stages.session import NoRoute, StageOutcome

    try:
        with step(f"running the stage {name}"):
            outcome: StageOutcome = resolve_name(STAGES[name])(session)
            session.engine.finish()
            return outcome
    except NoRoute as reason:
        is_optional = session.job.options.stages.where_they_apply and name != "model"
        return StageOutcome(Stage("not-applicable" if is_optional else "not-run", str(reason)))
    except (CannotRun, LeftOut) as error:
        return StageOutcome(Stage("not-run", str(error).rstrip(".")))
    except EngineFailure as failure:
        cause = Cause("unknown", "the engine failed without a wrong number to go by", f"{failure.code}: {failure}")
        return StageOutcome(Stage("fail", str(failure), [cause]))
    except WrongFiles as wrong:
        return StageOutcome(of_wrong_files(wrong))


def of_wrong_files(wrong: WrongFiles) -> Stage:
    cause = Cause(
        "weights",
        "the quantized weights are no faithful copy of the model",
        wrong.problems[0].message,
        blame="artifact",
    )
    return Stage("fail", "no reply was judged", [cause])


def _reproduced(session: "Session", outcome: "StageOutcome", fault: str) -> list[str]:
    from parity.explain.replies.reproducer import write_reproducer

    path, variable = session.job.options.stages.reproducer, session.job.target.api_key_env or KEY_VARIABLE
    return [write_reproducer(path, outcome.plans(), session.client, fault, variable)] if path else []


def bare_measurement(identity: Identity) -> Measurement:
    """Return the measurement of a run in which no oracle had a part."""
    labels = [Label.WEIGHTS_UNVERIFIED.text()] * (identity.weights == "unverified")
    return Measurement(identity, Judgement("calibrated", "reference", []), labels=labels)


def with_stages(measured: Measurement, stages: dict[str, Stage]) -> Measurement:
    """Return the measurement with these stages, and the verdict that follows from them."""
    judgement = measured.judgement
    failures = [
        Problem(cause.cause, cause.summary, stage_case(name))
        for name, stage in stages.items()
        for cause in stage.causes[:1]
    ]
    problems, inconclusive = judgement.problems + failures, judgement.inconclusive
    unrun = [
        stage.summary if len(stages) == 1 else f"in the stage {name}, {stage.summary}"
        for name, stage in stages.items()
        if stage.verdict == "not-run"
    ]
    if not (problems or inconclusive):
        has_pass = any(stage.verdict == "pass" for stage in stages.values())
        inconclusive = (
            f"{unrun[0]}." if unrun else None if has_pass else "none of these stages applies to this engine and model."
        )
    return dataclasses.replace(
        measured, judgement=replace(judgement, problems=problems, inconclusive=inconclusive, stages=stages)
    )
