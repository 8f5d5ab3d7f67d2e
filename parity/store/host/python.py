"""This Python process, and starting another on this very copy of parity."""

import gc
import hashlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2]

# Neither the working folder nor PYTHONPATH may supply another parity, and parity's neighbours may shadow nothing.
_START = (
    "import sys; sys.path[:] = [sys.argv.pop(1), *filter(None, sys.path)]; import parity; del sys.path[0]; "
    "from {} import main; main()"
)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend seconds scanning many new objects that all stay in use."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def own_code_digest() -> str:
    """Return a digest of all of parity's modules, since two commits may share a version number."""
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(PACKAGE.rglob("*.py")))).hexdigest()


def why_python_is_too_old() -> str:
    """Return why this Python cannot run parity, or nothing if it can. This module also loads in older ones."""
    version = sys.version_info[:2]
    return f"parity needs Python 3.11 or later, and this is {version[0]}.{version[1]}." if version < (3, 11) else ""


def python_command(
    module: str, *arguments: str, python: str = sys.executable, home: Path = PACKAGE.parent
) -> list[str]:
    """Return the command that calls a module's `main()`. `home` is the folder that holds the parity package."""
    return [python, "-c", _START.format(module), str(home), *arguments]
