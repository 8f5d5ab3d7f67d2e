"""Reading text as people save it, writing atomically, and hashing."""

import hashlib
import json
import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from parity.errors import BadInput
from parity.store.host.console import step

MAX_FILE_BYTES = 256 << 20
_MIN_AGE_NS = 2_000_000_000


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe or a device reports no size, and may never end.
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > MAX_FILE_BYTES else file.read(-1 if size else MAX_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    if max(size, len(data)) > MAX_FILE_BYTES:
        raise BadInput(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MB.")
    return data


def decode_text(data: bytes, where: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32 text, and turn CRLF and CR into LF."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{where}, line {line}: not valid UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{where} holds NUL bytes: it is not text. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def write_atomic(path: Path, data: bytes | Iterable[bytes]) -> None:
    """Write a file so that it is never seen half written, even after a crash."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(6).hex()}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "parity"


class HashCache:
    """Remembers the SHA-256 of large files, so that weights are read again only when they change."""

    MIN_CACHED_BYTES = 1 << 20

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, list[str]] | None = None
        self._lock = threading.Lock()

    def sha256(self, path: Path) -> str:
        stat = path.stat()
        # The change time is part of the identity because, unlike the modification time, nobody can set it back.
        identity = f"{stat.st_dev}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        # A file written within the clock's resolution could change again and keep its times.
        cacheable = stat.st_size >= self.MIN_CACHED_BYTES and time.time_ns() - stat.st_ctime_ns > _MIN_AGE_NS
        with self._lock:
            if cacheable and (entry := self._entries().get(str(path))) and entry[0] == identity:
                return entry[1]
        with step(f"hashing {path.name}"), path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if cacheable:
            with self._lock, suppress(OSError):
                self._entries()[str(path)] = [identity, digest]
                write_atomic(self._path, json.dumps(self._known).encode())
        return digest

    def _entries(self) -> dict[str, list[str]]:
        if self._known is None:
            try:
                self._known = {
                    name: [old, digest] for name, (old, digest) in json.loads(self._path.read_bytes()).items()
                }
            except (OSError, ValueError, TypeError, AttributeError):
                self._known = {}
        return self._known
