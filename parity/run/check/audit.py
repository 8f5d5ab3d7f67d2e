"""An audit from its options to its verdict and cause."""

from collections.abc import Iterator

from msgspec.structs import replace

from parity.engines.transcripts.files import TranscriptFiles
from parity.engines.transcripts.images import refuse_bad_images
from parity.engines.transcripts.transcript import Transcript
from parity.judge.constants import FALSE_ALARMS
from parity.reference.dequantized.model import WrongFiles
from parity.run.check.entry import CheckResult, job_for, scratch_workspace
from parity.run.check.request import CheckRequest
from parity.run.pipeline import make_receipt
from parity.run.stages.entry import of_wrong_files, started_scorer, with_stages
from parity.store.host.console import step
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement, Stage
from parity.store.records.receipt import Identity
from parity.store.workspace.job import JobSpec


def audited(request: CheckRequest) -> CheckResult:
    """Judge the transcripts in some files. None of their text is written anywhere."""
    files, total = TranscriptFiles(request.files), None
    # A broken record is refused before the model is loaded, unless it comes from a pipe, which can be read only once.
    if not any(path.is_fifo() or path.is_char_device() or path.is_socket() for path in request.files):
        with step("reading the transcripts"):
            total = sum(1 for _ in _with_readable_images(files))

    def measure(job: JobSpec) -> Measurement:
        nothing = Measurement(Identity(job.options.stages.reference_backend), Judgement("calibrated", "reference", []))
        return with_stages(nothing, {"audit": _audit(job, files, total)})

    with scratch_workspace() as workspace:
        job, _ = job_for(request, workspace, needs_dtype=False)
        return CheckResult.of_stages(job, make_receipt(job, measure))


def _with_readable_images(files: TranscriptFiles) -> Iterator[Transcript]:
    for transcript in files:
        if not transcript.left_out:
            refuse_bad_images(transcript.request.get("messages"), transcript.where)
        yield transcript


def _audit(job: JobSpec, files: TranscriptFiles, total: int | None) -> Stage:
    from parity.run.stages.auditor import Auditor

    def counted() -> Iterator[Transcript]:
        with step("scoring replies", total) as scoring:
            for transcript in _with_readable_images(files) if total is None else files:
                yield transcript
                scoring.done += 1

    try:
        with started_scorer(job, job.target) as scorer:
            auditor = Auditor(scorer, FALSE_ALARMS, job.target.sampler)
            auditor.add(counted())
            stage = auditor.stage()
    except WrongFiles as wrong:
        return of_wrong_files(wrong)
    return replace(stage, notes=[*stage.notes, *files.notes])
