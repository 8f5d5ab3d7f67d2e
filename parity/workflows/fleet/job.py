"""One target's run in a process of its own: an order goes in as a line, and a reply comes back as a line."""

import os
import sys
import threading
from pathlib import Path
from typing import Any

import msgspec

from parity.errors import BadInput, CannotRun, Lost
from parity.schema.codec import Record
from parity.schema.receipt import Receipt
from parity.workflows.baseline import build
from parity.workflows.measure import Options
from parity.workflows.plan import Task, task_for
from parity.workflows.run import run_target
from parity.workspace.root import Workspace


class Order(Record):
    row: str
    target: str
    options: Options
    build: bool = False
    """The workspace is a fresh copy, so the target's `build` command runs first."""


class Reply(Record):
    receipt: Receipt | None = None
    reason: str = ""
    bad_input: bool = False

    def unwrap(self) -> Receipt:
        if self.receipt is None:
            raise BadInput(self.reason) if self.bad_input else CannotRun(self.reason)
        return self.receipt


def order_for(task: Task, options: Options, *, build: bool = False) -> bytes:
    return msgspec.json.encode(Order(task.row_name, task.target_name, options, build), enc_hook=os.fspath)


def read_reply(line: bytes | None, log: str) -> Receipt:
    try:
        return msgspec.json.decode(line or b"", type=Reply).unwrap()
    except msgspec.DecodeError:
        raise Lost(f"lost: the job ended without an answer. {log}".strip()) from None


def serve() -> None:
    """The job's own side. It ends as soon as stdin closes, so it never outlives whoever is waiting for it."""
    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order, dec_hook=_path)
    threading.Thread(target=_exit_with_stdin, daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # whatever a library prints goes to the log
        replies.write(msgspec.json.encode(_carry_out(order)) + b"\n")


def _path(kind: type, value: Any) -> Path:
    return Path(value)


def _exit_with_stdin() -> None:
    while os.read(0, 4096):
        pass
    os._exit(1)


def _carry_out(order: Order) -> Reply:
    try:
        workspace = Workspace(Path.cwd())
        task = task_for(workspace, order.row, order.target)
        if order.build:
            build(workspace, task.target)
        return Reply(run_target(workspace, task, order.options))
    except (BadInput, CannotRun) as error:
        return Reply(reason=str(error), bad_input=isinstance(error, BadInput))
