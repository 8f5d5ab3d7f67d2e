"""Reading text as people save it, writing atomically, and hashing."""

import codecs
import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from parity.errors import BadInput

MAX_FILE_BYTES = 256 << 20
_SETTLED_NS = 2_000_000_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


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
    """UTF-8, or what a byte-order mark names, with CRLF and CR read as LF."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{where}, line {line}: not valid UTF-8 text. Save it as UTF-8.") from None
    if "\0" in text:
        raise BadInput(f"{where} holds NUL bytes: it is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def write_atomic(path: Path, data: bytes | Iterable[bytes]) -> None:
    """A reader, or a crash, sees the old file or the new one and never a part."""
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
    """SHA-256 of files, remembered by file identity so that large weights are read once."""

    SMALL = 1 << 20

    def __init__(self, path: Path) -> None:
        self._path = path
        self._known: dict[str, list[str]] | None = None

    def sha256(self, path: Path) -> str:
        stat = path.stat()
        # The change time is part of the identity because, unlike the modification time, nobody can set it back.
        identity = f"{stat.st_dev}:{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        # A file written within the clock's resolution could change again and keep its times.
        cacheable = stat.st_size >= self.SMALL and time.time_ns() - stat.st_ctime_ns > _SETTLED_NS
        if cacheable and (entry := self._entries().get(str(path))) and entry[0] == identity:
            return entry[1]
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if cacheable:
            self._entries()[str(path)] = [identity, digest]
            with suppress(OSError):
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
