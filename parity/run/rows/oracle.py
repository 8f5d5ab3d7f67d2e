"""Capturing the oracle of a row that already exists."""

from dataclasses import dataclass
from pathlib import Path

from parity.errors import BadInput, unknown
from parity.reference.capture import Calibration, capture
from parity.reference.model import Reference
from parity.reference.trusted import capture_from_target
from parity.store.records.golden import Golden
from parity.store.records.row import Backend, Row
from parity.store.workspace.goldens import oracle_path, write_golden
from parity.store.workspace.oracles import pack
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_model_row
from parity.store.workspace.suites import read_suite


@dataclass(frozen=True, slots=True)
class CaptureOptions:
    weights: Path | None = None
    backend: Backend = "cpu"
    from_target: str | None = None
    """The trusted target that takes the reference's place."""
    accept_incomplete: bool = False


def capture_row(workspace: Workspace, row: Row, options: CaptureOptions) -> tuple[Golden, bytes]:
    """Capture an oracle for the row as it now stands, and return its JSON and its arrays."""
    suite, wanted = read_suite(workspace, row), Calibration(accept_incomplete=options.accept_incomplete)
    if name := options.from_target:
        if name not in row.targets:
            raise unknown("target", name, row.targets)
        return pack(capture_from_target(workspace, row, suite, name, options.weights, wanted))
    with Reference(workspace, row.model, options.weights, options.backend) as reference:
        return pack(capture(reference, row, suite, wanted=wanted))


def capture_first(workspace: Workspace, name: str, options: CaptureOptions) -> str:
    """Write a row's first oracle, and return its path."""
    row, path = read_model_row(workspace, name), oracle_path(name)
    exists = BadInput(
        f"{path} exists, and capture never overwrites. A new one needs review: `parity golden propose {name}`."
    )
    if workspace.has(path):
        raise exists
    golden, floats = capture_row(workspace, row, options)
    with workspace.locked():
        if workspace.has(path):
            raise exists
        write_golden(workspace, path, golden, floats)
    return path
