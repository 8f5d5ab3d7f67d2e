"""Before a quantized target runs: checking its files, and making its golden if it has none."""

from parity.engines.devices import backend_here
from parity.errors import BadInput, CannotRun
from parity.reference.cache import cached
from parity.reference.dequantized.model import DequantizedReference, reference_for
from parity.store.host.console import note
from parity.store.records.codec import digest
from parity.store.records.golden import Golden
from parity.store.records.judgement import Problem
from parity.store.records.keys import Key
from parity.store.records.oracle import Oracle
from parity.store.records.quantization import TensorLoss
from parity.store.records.row import REFERENCE_DTYPES
from parity.store.workspace.goldens import quantized_path, write_golden
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import pack, unpack
from parity.store.workspace.quantized import files_have_changed, hashes_of, how_to_replace, locate


class WrongFiles(Exception):
    """The quantized files are not the golden's, or no faithful copy of the pin, so no engine is run."""

    def __init__(self, problems: list[Problem], hashes: dict[str, str]) -> None:
        self.problems, self.hashes = problems, hashes


def quantized_golden(job: JobSpec, oracle: Oracle) -> tuple[Oracle, dict[str, str]]:
    """Return the target's golden and, if that was made just now, its digest by its key.

    `oracle` is that golden if it exists, and otherwise the row's oracle.
    """
    target, workspace = job.target, job.engine_workspace
    if target.dtype not in REFERENCE_DTYPES:
        raise BadInput(
            f"{job.table}: the `dtype` of a quantized target is that of its activations, so it must be one of "
            f"{', '.join(REFERENCE_DTYPES)}. For a GGUF file, write float16."
        )
    if target.quantized and target.quantize_on_load:
        raise BadInput(f"{job.table}: `quantize_on_load` is for the pinned weights, so it cannot go with `quantized`.")
    # Once there is a golden, the files may lie only on the server's machine, which then reports what it has loaded.
    if oracle.golden.quantization and not files_have_changed(job):
        return oracle, {}
    files = {}
    if target.quantized:
        path = locate(workspace, target.quantized)
        files = hashes_of(workspace, path, trust_remote_code=job.row.model.trust_remote_code)
    if oracle.golden.quantization:
        raise WrongFiles(_problems_of_other_files(job), files)
    return _first_golden(job, oracle, files)


def _problems_of_other_files(job: JobSpec) -> list[Problem]:
    """Return the failure of files that are not the golden's, after whatever else is wrong with them."""
    path, reference = quantized_path(job.row_name, job.target_name), DequantizedReference(job)
    changed = f"wrong weights: {job.target.quantized} has changed since {path} was made."
    try:
        faults = reference.compare_with_pin()[0]
    except (BadInput, CannotRun) as error:
        return [Problem("wrong-weights", f"{changed} It cannot be compared with the pin: {error}")]
    finally:
        reference.stop()
    return [*faults, Problem("wrong-weights", changed if faults else f"{changed} {how_to_replace(path)}")]


def _first_golden(job: JobSpec, oracle: Oracle, files: dict[str, str]) -> tuple[Oracle, dict[str, str]]:
    target, is_check = job.target, job.options.engine_folder is not None
    if is_check:  # its workspace does not last, so a later check of the same weights takes the golden from the cache
        settings = [target.engine, target.dtype, target.logprobs, target.kv_cache, target.quantize_on_load]
        inputs = [oracle.golden, files, settings]
        golden, floats = cached(inputs, tuple[Golden, bytes], lambda: _capture(job, oracle, files))
    else:
        golden, floats = _capture(job, oracle, files)
    path = quantized_path(job.row_name, job.target_name)
    try:
        write_golden(job.goldens_from or job.workspace, path, golden, floats)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from None
    if not is_check:
        note(f"wrote {path}. Commit its folder. If it replaces a committed golden, it needs `parity revise` as well.")
    key = Key.of("quantized", job.row_name, job.target_name)
    return unpack(golden, floats, path), {str(key): digest(golden)}


def _capture(job: JobSpec, oracle: Oracle, files: dict[str, str]) -> tuple[Golden, bytes]:
    from parity.reference.dequantized.capture import capture_quantized

    reference, losses = reference_for(job, backend_here(job.target.backend)), list[TensorLoss]()
    try:
        if isinstance(reference, DequantizedReference):
            note(f"{job} has no golden yet: comparing {job.target.quantized} with the pin")
            problems, losses = reference.compare_with_pin()
            if problems:
                raise WrongFiles(problems, files)
        return pack(capture_quantized(job, reference, oracle, files, losses))
    finally:
        reference.stop()
