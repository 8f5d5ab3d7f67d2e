"""Running a job in this process, or in a child where a profiler or another ROCm tree needs a fresh one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from parity.errors import BadInput, CannotRun
from parity.run.build import Builds
from parity.run.executor import Executor
from parity.run.executors.worker import run_in_child
from parity.run.pipeline import make_receipt
from parity.store.host import sdk
from parity.store.host.sdk import find_rocm, roctx_library
from parity.store.ledger import receipts
from parity.store.records.codec import digest
from parity.store.records.labels import Label
from parity.store.records.receipt import Receipt
from parity.store.workspace.images import pinned_image, with_image
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.row_kind import kind_of

# ncu stops the program at every launch, and a decode has hundreds for each token.
_MOST_LAUNCHES = 2000


class LocalExecutor(Executor):
    def __init__(self, argument: str = "") -> None:
        super().__init__(argument)
        self._builds = Builds()

    def run(self, job: JobSpec) -> Receipt:
        if job.options.runtime:
            raise BadInput("the executor 'local' runs in no image. Leave out --executor or --runtime.")
        pinned, image, job = pinned_image(job), sdk.declared_image(), self._builds.built(job)
        receipt = _profiled(job) if job.options.profile else _unprofiled(job)
        return with_image(receipt, pinned, image, "declared")


def _profiled(job: JobSpec) -> Receipt:
    starts_own_processes, job = kind_of(job.row).starts_own_processes, job.with_options(profile=False)
    with recording(job) as trace:
        if starts_own_processes:
            receipt = make_receipt(job.with_options(profiler=trace.command))
        else:
            receipt = run_in_child(job, sdk.job_environment(job.target.backend), wrapper=trace.command)
        return replace(receipt, labels=[*receipt.labels, trace.keep()])


def _unprofiled(job: JobSpec) -> Receipt:
    if job.target.backend == "cpu" or kind_of(job.row).starts_own_processes:
        return make_receipt(job)
    env = sdk.job_environment(job.target.backend)
    # The loader reads its search path only as a process starts.
    if any(env[name] != os.environ.get(name) for name in ("LD_LIBRARY_PATH", "LD_PRELOAD") if name in env):
        return run_in_child(job, env)
    with _variables(env):
        return _with_rocm_tree(job, make_receipt(job))


def _with_rocm_tree(job: JobSpec, receipt: Receipt) -> Receipt:
    target = job.target
    if target.backend != "rocm" or target.url or target.dump or not (rocm := sdk.find_rocm()):
        return receipt
    runtime = receipt.identity.runtime | {"rocm_tree": rocm.tree.name}
    return replace(receipt, identity=replace(receipt.identity, runtime=runtime))


@contextmanager
def _variables(env: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ[name] for name in env if name in os.environ}
    os.environ.update(env)
    try:
        yield
    finally:
        for name in env:
            os.environ.pop(name, None)
        os.environ.update(before)


def profiler_command(job: JobSpec, folder: Path) -> list[str]:
    """Return what goes before the program. A row that starts its own process says there where profiling begins."""
    backend, marks_its_start = job.target.backend, kind_of(job.row).starts_own_processes
    if backend == "cpu":
        raise CannotRun("--profile needs a cuda or rocm target.")
    if backend == "cuda":
        detail = ["--profile-from-start", "off"] if marks_its_start else ["--metrics", "gpu__time_duration.sum"]
        common = ["--target-processes", "all", "--clock-control", "none", "--launch-count", str(_MOST_LAUNCHES)]
        return ["ncu", *common, *detail, "--export", str(folder / "trace")]
    # rocprofv3 loads the libraries beside it, so one from PATH could bring in a second tree.
    rocm = find_rocm()
    program = str(rocm.tree / "bin/rocprofv3") if rocm else "rocprofv3"
    if marks_its_start and not roctx_library():
        raise CannotRun("--profile needs ROCm's librocprofiler-sdk-roctx.so, to leave the inputs out of the trace.")
    traces = ["--kernel-trace", *["--marker-trace"] * marks_its_start]  # Pausing goes through the marker API.
    return [program, *traces, "--stats", "--output-format", "csv", "--output-directory", str(folder), "--"]


@dataclass(frozen=True, slots=True)
class Recording:
    workspace: Workspace
    folder: Path
    command: list[str]

    def keep(self) -> str:
        """Move the trace beside the receipts, under the hash of its content, and give the label that names it."""
        files = sorted(path for path in self.folder.rglob("*") if path.is_file())
        if not files:
            return Label.NO_TRACE.text(Path(self.command[0]).name, "")
        name = digest([self.workspace.hashes.sha256(path) for path in files])[:16]
        kept = receipts.folder(self.workspace) / "traces" / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        if not kept.exists():
            self.folder.rename(kept)
        return Label.TRACE.text(os.path.relpath(kept, self.workspace.root))


@contextmanager
def recording(job: JobSpec) -> Iterator[Recording]:
    with tempfile.TemporaryDirectory(prefix="profile-", dir=job.workspace.state) as scratch:
        folder = Path(scratch) / "trace"
        folder.mkdir()
        command = profiler_command(job, folder)
        if not shutil.which(command[0]):
            raise CannotRun(f"--profile needs {command[0]}, which is not installed.")
        yield Recording(job.workspace, folder, command)
