"""Oracles and suites that are computed once for each user, and found again by what they were computed from.

Reading the cache imports no torch. Nothing in it is a committed golden, and all of it may be deleted at any time.
"""

from collections.abc import Callable
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TypeVar

import msgspec

from parity import __version__
from parity.host.console import note
from parity.host.files import sha256, user_cache, write_atomic
from parity.schema.codec import digest
from parity.schema.golden import Golden
from parity.schema.oracle import Oracle
from parity.schema.row import Suite
from parity.workspace.oracles import pack, unpack

T = TypeVar("T")

_CODE = ("reference", "quantization", "engines/hf", "rows")
"""The packages of parity whose code decides what is cached."""
_HASH_LENGTH = 64


def cached_oracle(key: object, capture: Callable[[], Oracle]) -> Oracle:
    """Return the oracle stored under `key`, calling `capture` if there is none. The key must name all of its inputs."""
    golden, floats = _cached(["oracle", key], tuple[Golden, bytes], lambda: pack(capture()))
    return unpack(golden, floats, "the cached oracle")


def cached_suite(key: object, choose: Callable[[], Suite]) -> Suite:
    """Return the prompts stored under `key`, calling `choose` if there are none."""
    return _cached(["suite", key], Suite, choose)


def _cached(key: object, kind: type[T], compute: Callable[[], T]) -> T:
    """An entry is its own SHA-256 followed by MessagePack, so that a damaged one is computed again."""
    path = user_cache() / "references" / digest([key, _versions()])
    if path.is_file():
        entry = path.read_bytes()
        if entry[:_HASH_LENGTH] == sha256(data := entry[_HASH_LENGTH:]).encode():
            return msgspec.msgpack.decode(data, type=kind)
        note(f"warning: {path} is damaged, so it is computed again.")
    data = msgspec.msgpack.encode(value := compute())
    try:
        write_atomic(path, [sha256(data).encode(), data])
    except OSError as error:
        note(f"warning: cannot write to {path.parent} ({error.strerror}), so this will be computed again next time.")
    return value


@cache
def _versions() -> list[str | None]:
    root = Path(__file__).parents[1]
    files = sorted(path for package in _CODE for path in (root / package).glob("*.py"))
    code = sha256(b"".join(path.read_bytes() for path in files))
    return [__version__, code, *map(_installed, ("torch", "transformers", "tokenizers"))]


def _installed(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None
