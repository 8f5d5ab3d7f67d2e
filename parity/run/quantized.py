"""Before a quantized target runs: checking its files, and making its golden if it has none."""

from parity.engines.devices import backend_here
from parity.errors import BadInput, CannotRun
from parity.reference.builder import OracleBuilder
from parity.reference.dequantized.model import DequantizedReference, WrongFiles, reference_for
from parity.store.host.console import note
from parity.store.records.codec import digest
from parity.store.records.judgement import Problem
from parity.store.records.keys import Key
from parity.store.records.oracle import Oracle
from parity.store.records.row import REFERENCE_DTYPES
from parity.store.workspace.goldens import quantized_path, write_golden
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import pack, unpack
from parity.store.workspace.quantized import files_have_changed, hashes_of, how_to_replace, locate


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
    is_check = job.options.engine_folder is not None
    # A check's workspace does not last, so a later check of the same weights takes the golden from the cache.
    with OracleBuilder(reference_for(job, backend_here(job.target.backend)), use_cache=is_check) as builder:
        golden, floats = pack(builder.from_quantized(job, oracle, files))
    path = quantized_path(job.row_name, job.target_name)
    try:
        write_golden(job.goldens_from or job.workspace, path, golden, floats)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from None
    if not is_check:
        note(f"wrote {path}. Commit its folder. If it replaces a committed golden, it needs `parity revise` as well.")
    key = Key.of("quantized", job.row_name, job.target_name)
    return unpack(golden, floats, path), {str(key): digest(golden)}
