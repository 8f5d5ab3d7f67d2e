"""A job for another process, whether here, in a container or on a Ray node.

The order is one argument. The answer is one file in a folder: the receipt, or the reason why there is none.
"""

import dataclasses
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from parity.errors import BadInput, CannotRun, DidNotStart, Lost, ParityError
from parity.host.console import note
from parity.host.files import read_bytes, write_atomic
from parity.host.process import Child, describe_exit
from parity.ledger import receipts
from parity.schema.codec import Record
from parity.schema.receipt import Receipt
from parity.workflows.measure import RunOptions
from parity.workflows.plan import JobSpec
from parity.workspace.root import Workspace

_RECEIPT = "receipt.json"
_REFUSALS = {"bad-input.txt": BadInput, "did-not-start.txt": DidNotStart, "cannot-run.txt": CannotRun}


class Order(Record):
    root: str
    row: str
    target: str
    out: str
    options: RunOptions
    prepared: bool = False
    """The ROCm tree and the profiler are in place."""
    bound: bool = False
    """No parity outside will bind the receipt to its image, so the job does."""


def write_order(root: Path, task: JobSpec, options: RunOptions, out: Path, **manner: bool) -> str:
    options = dataclasses.replace(options, weights=options.weights and options.weights.resolve())
    order = Order(str(root), task.row_name, task.target_name, str(out), options, **manner)
    return msgspec.json.encode(order, enc_hook=os.fspath).decode()


def read_order(text: str) -> Order:
    return msgspec.json.decode(text, type=Order, dec_hook=lambda _, path: Path(path))


def answer(out: Path, work: Callable[[], Receipt]) -> int:
    """Do the work, leave its answer in `out`, and give the exit status."""
    (out / _RECEIPT).unlink(missing_ok=True)
    try:
        receipt = work()
    except ParityError as error:
        name = next((name for name, kind in _REFUSALS.items() if isinstance(error, kind)), "bad-input.txt")
        write_atomic(out / name, str(error).encode(errors="backslashreplace"))
        note(str(error))
        return error.exit_status
    write_atomic(out / _RECEIPT, receipts.seal(receipt).data)
    return receipt.exit_status


def read_answer(files: Mapping[str, bytes], ending: str, log: str) -> Receipt:
    """`files` are those that the job left, by name. `ending` says how its process ended."""
    if _RECEIPT in files:
        return receipts.unseal(files[_RECEIPT], _RECEIPT).receipt
    for name, kind in _REFUSALS.items():
        if name in files:
            raise kind(files[name].decode())
    raise Lost(f"lost: {ending} and left no receipt." + (f" Its log ends:\n{log}" if log else ""))


def collect(child: Child, program: str, out: Path) -> Receipt:
    """Wait for a job's process, and read its answer."""
    try:
        status = child.wait(None)
    finally:
        child.stop()
    files = {name: read_bytes(out / name) for name in (_RECEIPT, *_REFUSALS) if (out / name).exists()}
    return read_answer(files, f"{Path(program).name} {describe_exit(status or 0)}", child.tail())


def new_outbox() -> Path:
    """A folder for one job's answer, from the workspace's root."""
    return Path(".parity/jobs", os.urandom(6).hex())


@contextmanager
def outbox(workspace: Workspace) -> Iterator[Path]:
    (out := workspace.state.parent / new_outbox()).mkdir(parents=True)
    try:
        yield out
    finally:
        shutil.rmtree(out, ignore_errors=True)
