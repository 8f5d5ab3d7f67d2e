"""Capturing the oracle of a row that already exists."""

from pathlib import Path

from parity.errors import BadInput
from parity.reference.capture import capture
from parity.reference.model import Reference
from parity.schema.golden import Golden
from parity.schema.row import Backend, Row
from parity.workspace.goldens import oracle_path, write_golden
from parity.workspace.oracles import pack
from parity.workspace.root import Workspace
from parity.workspace.row_kind import kind_of
from parity.workspace.rows import read_row
from parity.workspace.suites import read_suite


def capture_row(workspace: Workspace, row: Row, weights: Path | None, backend: Backend) -> tuple[Golden, bytes]:
    """Capture an oracle for the row as it now stands, and return its JSON and its arrays."""
    if not kind_of(row).has_goldens:
        raise BadInput("only a model row has an oracle. A kernel row has a contract in its place.")
    suite = read_suite(workspace, row)
    with Reference(workspace, row.model, weights, backend) as reference:
        return pack(capture(reference, row, suite))


def capture_first(workspace: Workspace, name: str, weights: Path | None, backend: Backend) -> str:
    """Write a row's first oracle, and return its path."""
    row, path = read_row(workspace, name), oracle_path(name)
    exists = BadInput(
        f"{path} exists, and capture never overwrites. A new one needs review: `parity golden propose {name}`."
    )
    if workspace.has(path):
        raise exists
    golden, floats = capture_row(workspace, row, weights, backend)
    with workspace.locked():
        if workspace.has(path):
            raise exists
        write_golden(workspace, path, golden, floats)
    return path
