"""Results that are kept in .parity/cache/ only to save time. A missing or unwritable cache changes no answer."""

import os
import zlib
from contextlib import suppress
from functools import cache
from stat import S_ISLNK
from typing import TypeVar

import msgspec

from parity.store.host.files import sha256, write_atomic
from parity.store.host.python import PACKAGE
from parity.store.workspace.root import Workspace

T = TypeVar("T")
Stamp = tuple[int, int, int, int, int]
"""A file's device, inode, size, modification time and change time. Unlike the others, the last cannot be set back."""

MIN_AGE_NS = 2_000_000_000
"""A file that was written within the clock's resolution could change again and keep its times."""
_BROKEN_LINK: Stamp = (0, 0, 0, 0, 0)


def stamp_of(path: str) -> Stamp | None:
    """Return the stamp of what a path leads to, or None if there is nothing of that name."""
    stat = None
    try:
        stat = os.lstat(path)
        if S_ISLNK(stat.st_mode):
            stat = os.stat(path)  # noqa: PTH116 (a Path each is too slow for 1,000 rows)
    except OSError:
        return _BROKEN_LINK if stat else None
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def read_cache(workspace: Workspace, name: str, kind: type[T]) -> T | None:
    """Return a cached value, unless it is missing or damaged, or was written by other code than this."""
    with suppress(OSError, msgspec.DecodeError):
        header, _, body = (workspace.state / "cache" / name).read_bytes().partition(b"\n")
        if header == _header(body):
            return msgspec.msgpack.decode(body, type=kind)
    return None


def write_cache(workspace: Workspace, name: str, value: object) -> None:
    body = msgspec.msgpack.encode(value)
    with suppress(OSError):
        write_atomic(workspace.state / "cache" / name, [_header(body), b"\n", body])


def _header(body: bytes) -> bytes:
    return f"{_code_digest()} {zlib.crc32(body)}".encode()


@cache
def _code_digest() -> str:
    """Return a digest that changes with any of parity's modules, since two commits may share a version number."""
    paths = (f"{folder}/{name}" for folder, _, names in os.walk(PACKAGE) for name in names)
    stats = ((path, os.lstat(path)) for path in paths if path.endswith(".py"))
    return sha256(repr(sorted((path, stat.st_size, stat.st_ctime_ns) for path, stat in stats)).encode())
