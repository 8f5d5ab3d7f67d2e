"""Packing the installed parity into a wheel, for CI that cannot reach the folder that it was installed from."""

import base64
import hashlib
import io
import os
import zipfile
from importlib import metadata
from pathlib import Path

from parity import __version__
from parity.errors import BadInput

WHEEL_NAME = f"parity-{__version__}-py3-none-any.whl"
_INFO = f"parity-{__version__}.dist-info"
_WHEEL = "Wheel-Version: 1.0\nGenerator: parity\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build_wheel() -> bytes:
    """Return the wheel. The same code gives the same bytes."""
    files = _package_files() | {f"{_INFO}/{name}": text.encode() for name, text in _metadata().items()}
    record = [f"{name},sha256={_record_hash(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{_INFO}/RECORD"] = "".join([*record, f"{_INFO}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as wheel:
        for name, data in files.items():
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _package_files() -> dict[str, bytes]:
    package = Path(__file__).parents[1]
    # In a checkout, the shipped kernel tasks are behind a link.
    paths = sorted(Path(folder, name) for folder, _, names in os.walk(package, followlinks=True) for name in names)
    own = (path for path in paths if path.parent.name != "__pycache__" and not path.name.startswith("."))
    return {path.relative_to(package.parent).as_posix(): path.read_bytes() for path in own}


def _metadata() -> dict[str, str]:
    for installed in metadata.distributions(name="parity"):
        # A build leaves an egg-info folder in a checkout, which has no METADATA.
        if (text := installed.read_text("METADATA")) and (entry_points := installed.read_text("entry_points.txt")):
            return {"METADATA": text, "entry_points.txt": entry_points, "WHEEL": _WHEEL}
    raise BadInput("this parity is not installed, so it cannot be packed for CI. Install it with pip first.")


def _record_hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
