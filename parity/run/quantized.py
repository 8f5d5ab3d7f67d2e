"""Before a quantized target runs: checking its files, and making its golden if it has none."""

from contextlib import ExitStack
from dataclasses import dataclass, field

from parity.engines.devices import find_device
from parity.errors import BadInput, CannotRun
from parity.reference.dequantized.model import DequantizedReference, reference_for
from parity.store.host.console import note
from parity.store.records.codec import digest
from parity.store.records.judgement import Problem
from parity.store.records.keys import Key
from parity.store.records.oracle import Oracle
from parity.store.records.quantization import TensorLoss
from parity.store.records.row import REFERENCE_DTYPES, Backend
from parity.store.workspace.goldens import quantized_path, write_golden
from parity.store.workspace.job import JobSpec
from parity.store.workspace.oracles import pack, unpack
from parity.store.workspace.quantized import files_have_changed, hashes_of, how_to_replace, locate


@dataclass(frozen=True, slots=True)
class PreparedGolden:
    """What a quantized target is judged against, or else the problems of its files, with which no engine is run."""

    oracle: Oracle
    problems: list[Problem] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    """The hashes of the files that have those problems."""
    new_inputs: dict[str, str] = field(default_factory=dict)
    """The digest of a golden that was made just now, by its key."""


def prepare(job: JobSpec, oracle: Oracle) -> PreparedGolden:
    """Return the target's golden. `oracle` is that golden if it exists, and otherwise the row's oracle."""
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
        return PreparedGolden(oracle)
    files = {}
    if target.quantized:
        path = locate(workspace, target.quantized)
        files = hashes_of(workspace, path, trust_remote_code=job.row.model.trust_remote_code)
    if oracle.golden.quantization:
        return PreparedGolden(oracle, _problems_of_other_files(job), files)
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


def _first_golden(job: JobSpec, oracle: Oracle, files: dict[str, str]) -> PreparedGolden:
    from parity.reference.dequantized.capture import capture_quantized

    reference, losses = reference_for(job, _backend(job)), list[TensorLoss]()
    with ExitStack() as stack:
        stack.callback(reference.stop)
        if isinstance(reference, DequantizedReference):
            note(f"{job} has no golden yet: comparing {job.target.quantized} with the pin")
            problems, losses = reference.compare_with_pin()
            if problems:
                return PreparedGolden(oracle, problems, files)
        golden, floats = pack(capture_quantized(job, reference, oracle, files, losses))
    path = quantized_path(job.row_name, job.target_name)
    try:
        write_golden(job.goldens_from or job.workspace, path, golden, floats)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}.") from None
    if not job.options.engine_folder:  # `parity check` has only a scratch workspace
        note(f"wrote {path}. Commit its folder. If it replaces a committed golden, it needs `parity revise` as well.")
    key = Key.of("quantized", job.row_name, job.target_name)
    return PreparedGolden(unpack(golden, floats, path), new_inputs={str(key): digest(golden)})


def _backend(job: JobSpec) -> Backend:
    """Return the target's backend if its device is here. A server's device may be on another machine."""
    try:
        find_device(job.target.backend)
    except CannotRun:
        return "cpu"
    return job.target.backend
