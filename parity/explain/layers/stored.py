"""Keeping each row's latest comparison for the HTML report, outside git."""

from pathlib import Path

from parity.store.host.files import read_bytes, write_atomic
from parity.store.records.codec import canonical, convert, digest, parse_json
from parity.store.records.layers import LayerComparison
from parity.store.records.row import Pin
from parity.store.workspace.root import Workspace


def _path(workspace: Workspace, row: str) -> Path:
    return workspace.state / "layers" / f"{row}.json"


def store(workspace: Workspace, row: str, comparison: LayerComparison) -> None:
    write_atomic(_path(workspace, row), canonical(comparison))


def latest(workspace: Workspace, row: str, pin: Pin) -> LayerComparison | None:
    """Return a row's latest comparison, unless the row has been pinned to other files since."""
    if not (path := _path(workspace, row)).is_file():
        return None
    comparison = convert(parse_json(read_bytes(path), str(path)), LayerComparison, str(path))
    return comparison if comparison.pin == digest(pin.files) else None
