"""Handing a job to another process, whether here, in a container or on a Ray node.

The request is one argument. The answer is one file in a folder: the receipt, or the reason why there is none.
"""

import dataclasses
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec

from parity.errors import BadInput, CannotRun, DidNotStart, Lost, ParityError
from parity.run.executor import executor_here
from parity.store.host.console import note, step
from parity.store.host.files import read_bytes, write_atomic
from parity.store.host.process import Child, describe_exit
from parity.store.host.python import python_command
from parity.store.ledger import receipts
from parity.store.records.codec import Record
from parity.store.records.job import RunOptions
from parity.store.records.receipt import Receipt
from parity.store.workspace.job import JobSpec
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job

_RECEIPT = "receipt.json"
_ERROR_FILES = {"bad-input.txt": BadInput, "did-not-start.txt": DidNotStart, "cannot-run.txt": CannotRun}


class JobRequest(Record):
    root: str
    row: str
    target: str
    answer_folder: str
    options: RunOptions


def encode_request(job: JobSpec, answer_folder: Path, root: Path | None = None) -> str:
    """`root` is the workspace's folder as the worker will see it, where that is not where it lies here."""
    options = dataclasses.replace(job.options, weights=job.options.weights and job.options.weights.resolve())
    request = JobRequest(str(root or job.workspace.root), job.row_name, job.target_name, str(answer_folder), options)
    return msgspec.json.encode(request, enc_hook=os.fspath).decode()


def worker_command(job: JobSpec, answer_folder: Path) -> list[str]:
    return python_command(__name__, encode_request(job, answer_folder))


def serve_request(text: str) -> int:
    """The worker's side: run the job, leave its answer, and return the exit status."""
    request = msgspec.json.decode(text, type=JobRequest, dec_hook=lambda _, path: Path(path))
    folder = Path(request.answer_folder)
    (folder / _RECEIPT).unlink(missing_ok=True)
    try:
        job = read_job(Workspace(Path(request.root).absolute()), request.row, request.target, request.options)
        receipt = executor_here(job.options.runtime).run(job)
    except ParityError as error:
        name = next((name for name, kind in _ERROR_FILES.items() if isinstance(error, kind)), "bad-input.txt")
        write_atomic(folder / name, str(error).encode(errors="backslashreplace"))
        note(str(error))
        return error.exit_status
    write_atomic(folder / _RECEIPT, receipts.to_stored(receipt).data)
    return receipt.exit_status


def read_answer(files: Mapping[str, bytes], ending: str, log: str) -> Receipt:
    """`files` are those that the worker left, by name. `ending` says how its process ended."""
    if _RECEIPT in files:
        return receipts.parse_stored(files[_RECEIPT], _RECEIPT).receipt
    for name, kind in _ERROR_FILES.items():
        if name in files:
            raise kind(files[name].decode())
    raise Lost(f"lost: {ending} and left no receipt." + (f" Its log ends:\n{log}" if log else ""))


def wait_for_answer(child: Child, program: str, folder: Path) -> Receipt:
    with step(f"waiting for {Path(program).name}"):
        status = child.run_to_end()
    files = {name: read_bytes(folder / name) for name in (_RECEIPT, *_ERROR_FILES) if (folder / name).exists()}
    return read_answer(files, f"{Path(program).name} {describe_exit(status or 0)}", child.tail())


def run_in_child(job: JobSpec, env: dict[str, str], wrapper: Sequence[str] = ()) -> Receipt:
    """Run a job in a new process with more variables, and perhaps under a program such as a profiler."""
    with answer_folder(job.workspace) as folder:
        command = [*wrapper, *worker_command(job, folder)]
        return wait_for_answer(Child(command, job.workspace.root, env), command[0], folder)


def new_answer_path() -> Path:
    """Return a folder name for one job's answer, relative to the workspace."""
    return Path(".parity/jobs", os.urandom(6).hex())


@contextmanager
def answer_folder(workspace: Workspace) -> Iterator[Path]:
    folder = workspace.state.parent / new_answer_path()
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    sys.exit(serve_request(sys.argv[1]))
