"""Temporary folders for files as large as a model, for which the system's own is often too small or in memory."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from parity.store.host.files import user_cache


@contextmanager
def large_scratch() -> Iterator[Path]:
    """Yield an empty folder in parity's cache, after removing those that killed processes have left there."""
    root = user_cache() / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    for files in root.glob("*/files"):
        with suppress(Timeout, FileNotFoundError), FileLock(files.with_name("lock"), timeout=0):
            shutil.rmtree(files.parent)
    with tempfile.TemporaryDirectory(dir=root) as folder, FileLock(Path(folder, "lock")):
        files = Path(folder, "files")
        files.mkdir()
        yield files
