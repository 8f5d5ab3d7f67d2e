"""Keeping each row's latest comparison for the HTML report, outside git."""

from pathlib import Path

from parity.host.files import read_bytes, write_atomic
from parity.schema.codec import canonical, convert, digest, parse_json
from parity.schema.layers import LayerComparison
from parity.schema.row import Pin
from parity.workspace.root import Workspace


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
