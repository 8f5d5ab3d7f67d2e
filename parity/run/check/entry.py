"""A check from its options to its verdict and causes.

The check is an ordinary run of an ordinary row. The row lies in a scratch workspace that lasts as long as the check.
"""

import dataclasses
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace

from parity.engines.servers.served import read_config
from parity.engines.transcripts.images import image_urls, refuse_bad_prompts, takes_images
from parity.errors import EXIT_STATUS, BadInput, CannotRun
from parity.explain.causes import Explanation
from parity.judge.drift import errors_of
from parity.reference.dequantized.model import refuse_unreadable
from parity.run.check.oracle import builder_for, oracle_for, suite_for
from parity.run.check.request import CheckRequest
from parity.run.check.target import FoundServer, check_target, engine_keys, shows_only_text, trusted_target
from parity.run.executor import executor_here
from parity.run.explaining import ExplainOptions, explain
from parity.run.measure import LoadedTarget
from parity.run.pipeline import make_receipt, run_jobs
from parity.run.record import RunPolicy
from parity.run.result import RunResult
from parity.run.rows.add import case_table
from parity.run.stages.entry import measure_stages, uses_oracle
from parity.store.host.console import note
from parity.store.host.files import read_bytes
from parity.store.ledger.receipts import StoredReceipt, to_stored
from parity.store.records.job import RunOptions
from parity.store.records.judgement import StageName
from parity.store.records.oracle import Oracle
from parity.store.records.receipt import Receipt
from parity.store.records.row import Backend, Prompt, Row, Suite
from parity.store.records.trace import Output, Trace
from parity.store.workspace.goldens import oracle_path, write_golden
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import pack
from parity.store.workspace.pins import config_file, make_pin, resolve
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import render_row, row_path
from parity.store.workspace.suites import USER_CASE, parse_prompts, render_prompts, with_tokens

_LEAST_PROBABILITY = 1e-6
"""The rest of the vocabulary counts as at least this likely, since a float32 sum cannot resolve less."""


@dataclass(frozen=True, slots=True)
class Agreement:
    """How close an engine's distributions are to the oracle's. These figures are reported, and decide nothing."""

    kl: float | None
    """The mean KL divergence from the oracle to the engine, in nats. None without log-probabilities."""
    top1: float | None
    """The share of the judged positions at which both chose the same token. None if none was judged."""


@dataclass(frozen=True, slots=True)
class CheckResult:
    """The result of a check, an audit or a soak."""

    job: JobSpec
    run: RunResult
    stored: StoredReceipt
    server: FoundServer | None = None
    agreement: Agreement = Agreement(None, None)
    explanation: Explanation | None = None
    """Only a failure has one."""

    @classmethod
    def of_stages(cls, job: JobSpec, receipt: Receipt, server: FoundServer | None = None) -> "CheckResult":
        """Return the result of a run in which no oracle had a part."""
        stored, causes = to_stored(receipt), receipt.judgement.stage_causes
        explanation = Explanation(job.row_name, job.target_name, stored.id, "fail", causes=causes) if causes else None
        return cls(job, RunResult(job.row_name, job.target_name, stored), stored, server, explanation=explanation)

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.run.verdict]


@contextmanager
def scratch_workspace() -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory(prefix="parity-check-") as scratch:
        yield Workspace(Path(scratch).resolve())


@contextmanager
def checked(request: CheckRequest) -> Iterator[CheckResult]:
    """Run a check. Its job's workspace can be read until the block ends. If nothing can be judged, this raises."""
    with scratch_workspace() as workspace:
        job, server = _prepare(request, workspace)
        if not uses_oracle(job.target):
            yield CheckResult.of_stages(job, make_receipt(job), server)
            return
        run, stored = _run(job)
        device = stored.receipt.identity.device.get("type", "")
        if request.backend is None and device != job.target.backend and device in get_args(Backend):
            note(f"the engine says that it runs on {device}")
            job = _on_backend(job, device)
            run, stored = _run(job)
        if run.verdict == "pass" and server and server.first_failure:
            raise CannotRun(f"the server passed, but only after its first reply was wrong: {server.first_failure}")
        explanation = None
        if run.verdict == "fail":
            options = ExplainOptions(engine_folder=job.options.engine_folder)
            explanation = explain(job.workspace, job.row_name, job.target_name, options, stored.id)
        figures = agreement(LoadedTarget.load(job).oracle, stored.receipt)
        yield CheckResult(job, run, stored, server, figures, explanation)


def soaked(request: CheckRequest) -> CheckResult:
    with scratch_workspace() as workspace:
        job, servers = job_for(request, workspace, needs_dtype=False)
        return CheckResult.of_stages(job, make_receipt(job, lambda _: measure_stages(job, ["soak"])), servers[0])


def job_for(
    request: CheckRequest, workspace: Workspace, prompt_count: int = 0, *, needs_dtype: bool
) -> tuple[JobSpec, list[FoundServer]]:
    """Return a job whose row has no cases yet, and the servers that it names. Mistakes show before any long wait."""
    server = None if request.url is None else FoundServer.at(request.url, request, request.engine, request.served_model)
    trusted = None if request.reference_url is None else FoundServer.at(request.reference_url, request)
    servers, keys = [each for each in (server, trusted) if each], engine_keys(request, server, prompt_count)
    config = read_config(config_file(request.model, request.revision))
    for each in servers:
        each.check_model(request, config)
    pin = make_pin(workspace, request.model, request.revision, request.trust_remote_code)
    target = check_target(request, keys, server, pin, resolve(workspace, pin).paths, needs_dtype=needs_dtype)
    if target.quantized:
        refuse_unreadable(workspace, pin, target.quantized)
    options = RunOptions(request.command_line, engine_folder=Path.cwd(), stages=request.options)
    return JobSpec(
        workspace, _row_name(request.model), Row(pin, targets={target.engine: target}), target.engine, options
    ), servers


def _prepare(request: CheckRequest, workspace: Workspace) -> tuple[JobSpec, FoundServer | None]:
    """Write the check's row and, if the stage `model` needs one, its oracle."""
    own = parse_prompts(read_bytes(request.prompts), str(request.prompts)) if request.prompts else []
    _check_images_in(own, request)
    job, servers = job_for(request, workspace, len(own), needs_dtype=True)
    name, pin, server = job.row_name, job.row.model, servers[0] if request.url else None
    baseline = trusted_target(request, servers[-1], job.target) if request.reference_url else None
    # The later stages are judged by transformers, which a comparison of two servers is not about.
    target = replace(job.target, stages=request.stages or (["model"] if baseline else list(get_args(StageName))))
    if not baseline and shows_only_text(workspace, pin, target):
        note("the server shows no tokens without a template, so its replies are judged as text")
        target = replace(target, text_only=True)
    suite, oracle = {USER_CASE: with_tokens(own, request.tokens)} if own else {}, None
    with builder_for(request, workspace, pin, target) as builder:
        suite = suite_for(request, builder, own) if uses_oracle(target) else suite
        cases = case_table(name, {case: (request.tokens, prompts) for case, prompts in suite.items()})
        row = Row(pin, cases=cases, targets={target.engine: target})
        if uses_oracle(target):
            suite, oracle = oracle_for(request, builder, row, suite, servers, baseline)
    _write(workspace, name, row, suite, oracle)
    return dataclasses.replace(job, row=row), server


def _check_images_in(own: list[Prompt], request: CheckRequest) -> None:
    """Refuse prompts with images that cannot be read, or that no stage would judge."""
    if not any(image_urls(each.messages) for each in own):
        return
    refuse_bad_prompts(own, str(request.prompts))
    if not takes_images(read_config(config_file(request.model, request.revision))):
        raise BadInput(f"{request.prompts} has images, and {request.model} takes none.")
    if not (request.url and "images" in (request.stages or ["images"] * (not request.reference_url))):
        raise BadInput(f"{request.prompts} has images. They need a server at --url, and the stage images.")


def _row_name(model: str) -> str:
    """Return the last part of the model's name, as far as a row may be called that."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", Path(model).name).strip("_.-")[:64] or "model"


def _write(workspace: Workspace, name: str, row: Row, suite: Suite, oracle: Oracle | None) -> None:
    for case, prompts in suite.items():
        workspace.write(row.cases[case].prompts, render_prompts(prompts))
    if oracle:
        write_golden(workspace, oracle_path(name), *pack(oracle))
    workspace.write(row_path(name), render_row(row))


def _on_backend(job: JobSpec, backend: str) -> JobSpec:
    row = replace(job.row, targets={job.target_name: replace(job.target, backend=backend)})
    job.workspace.write(row_path(job.row_name), render_row(row))
    return JobSpec(job.workspace, job.row_name, row, job.target_name, job.options)


def _run(job: JobSpec) -> tuple[RunResult, StoredReceipt]:
    [run] = run_jobs(job.workspace, [job], executor_here(None), RunPolicy(findings=False, set_aside=True))
    if run.stored is None or run.unsaved:
        raise run.error or CannotRun(f"{run.unsaved}.")
    return run, run.stored


def agreement(oracle: Oracle, receipt: Receipt) -> Agreement:
    """Return the run's figures. Those of a quantized target are what its weights cost against the original ones."""
    judgement = receipt.judgement
    if judgement.quality:
        return Agreement(judgement.quality.kl, judgement.quality.top1)
    judged = sum(result.judged for result in judgement.prompts)
    differing = sum(each.position < result.judged for result in judgement.prompts for each in result.divergences)
    outputs = Trace.restored(receipt).outputs
    return Agreement(kl_divergence(oracle, outputs), 1 - differing / judged if judged else None)


def kl_divergence(oracle: Oracle, outputs: dict[int, Output]) -> float | None:
    """Return the mean over the positions, taking the oracle's candidates one by one and all other tokens as one.

    A candidate that the engine did not list counts as being as likely as it could be, so this is a lower bound.
    """
    errors = errors_of(oracle, outputs)
    if not (known := errors.listed > 1).any():
        return None
    logprobs = oracle.top_logprobs[errors.lines[known]].astype(np.float64)
    p, q = (np.exp(np.minimum(each, 0)) for each in (logprobs, logprobs + errors.nats[known]))
    p, q = (np.column_stack([each, np.maximum(1 - each.sum(axis=1), _LEAST_PROBABILITY)]) for each in (p, q))
    p, q = (np.maximum(each, np.finfo(np.float64).tiny) for each in (p, q))
    # The last two terms sum to zero, but keep each token's part positive when the sums are rounded.
    return float((p * (np.log(p) - np.log(q)) - p + q).sum(axis=1).mean())
