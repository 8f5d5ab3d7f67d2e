"""Oracles and suites that are computed once for each user, and found again by what they were computed from.

Reading the cache imports no torch. Nothing in it is a committed golden, and all of it may be deleted at any time.
"""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TypeVar, cast

import msgspec

from parity.store.host.console import note
from parity.store.host.files import sha256, user_cache, write_atomic
from parity.store.host.python import own_code_digest
from parity.store.host.sdk import installed_version
from parity.store.records.codec import digest
from parity.store.records.golden import Golden
from parity.store.records.oracle import Oracle
from parity.store.workspace.oracles import pack, unpack

T = TypeVar("T")

_HASH_LENGTH = 64


def cached(key: object, kind: type[T], compute: Callable[[], T]) -> T:
    """Return the value stored under `key`, calling `compute` if there is none. The key must name all of its inputs."""
    if kind is Oracle:  # its arrays are kept as they are in a golden's files
        golden, floats = cached(key, tuple[Golden, bytes], lambda: pack(cast(Oracle, compute())))
        return cast(T, unpack(golden, floats, "the cached oracle"))
    path = user_cache() / "references" / digest([key, str(kind), _versions()])
    value = _read(path, kind)
    if value is None:
        value = compute()
        _write(path, value)
    return value


def _read(path: Path, kind: type[T]) -> T | None:
    """An entry is its own SHA-256 followed by MessagePack, so that a damaged one is never used."""
    try:
        entry = path.read_bytes()
    except OSError as error:
        if not isinstance(error, FileNotFoundError):
            note(f"warning: cannot read {path} ({error.strerror}), so it is computed again.")
        return None
    stored_hash, data = entry[:_HASH_LENGTH], entry[_HASH_LENGTH:]
    if stored_hash == sha256(data).encode():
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
    return [own_code_digest(), *map(installed_version, ("torch", "transformers", "tokenizers", "numpy", "gguf"))]
