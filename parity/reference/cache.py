"""Oracles and suites that are computed once for each user, and found again by what they were computed from.

Reading the cache imports no torch. Nothing in it is a committed golden, and all of it may be deleted at any time.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

import msgspec

from parity.store.host.console import note
from parity.store.host.files import sha256, user_cache, write_atomic
from parity.store.host.python import own_code_digest
from parity.store.records.codec import digest
from parity.store.records.golden import Golden
from parity.store.records.oracle import Oracle
from parity.store.records.row import Suite
from parity.store.workspace.oracles import pack, unpack

T = TypeVar("T")

_HASH_LENGTH = 64


def cached_oracle(key: object, capture: Callable[[], Oracle]) -> Oracle:
    """Return the oracle stored under `key`, calling `capture` if there is none. The key must name all of its inputs."""
    golden, floats = _cached(["oracle", key], tuple[Golden, bytes], lambda: pack(capture()))
    return unpack(golden, floats, "the cached oracle")


def cached_suite(key: object, choose: Callable[[], Suite]) -> Suite:
    """Return the prompts stored under `key`, calling `choose` if there are none."""
    return _cached(["suite", key], Suite, choose)


@contextmanager
def cached_folder(key: object, folder: Path) -> Iterator[None]:
    """Fill a folder with the files stored under `key`. If there are none, store those that the block writes there."""
    path = _path(["folder", key])
    files = _read(path, dict[str, bytes]) or {}
    for name, data in files.items():
        write_atomic(folder / name, data)
    yield
    if not files and (written := {file.name: file.read_bytes() for file in folder.glob("*")}):
        _write(path, written)


def _cached(key: object, kind: type[T], compute: Callable[[], T]) -> T:
    if (value := _read(path := _path(key), kind)) is None:
        _write(path, value := compute())
    return value


def _path(key: object) -> Path:
    return user_cache() / "references" / digest([key, _versions()])


def _read(path: Path, kind: type[T]) -> T | None:
    """An entry is its own SHA-256 followed by MessagePack, so that a damaged one is never used."""
    try:
        entry = path.read_bytes()
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            note(f"warning: cannot read {path} ({error.strerror}), so it is computed again.")
        return None
    if entry[:_HASH_LENGTH] == sha256(data := entry[_HASH_LENGTH:]).encode():
        return msgspec.msgpack.decode(data, type=kind)
    note(f"warning: {path} is damaged, so it is computed again.")
    return None


def _write(path: Path, value: object) -> None:
    data = msgspec.msgpack.encode(value)
    try:
        write_atomic(path, [sha256(data).encode(), data])
    except OSError as error:
        note(f"warning: cannot write to {path.parent} ({error.strerror}), so this will be computed again next time.")


@cache
def _versions() -> list[str | None]:
    return [own_code_digest(), *map(_installed, ("torch", "transformers", "tokenizers", "numpy", "gguf"))]


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
