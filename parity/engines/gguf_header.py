"""A GGUF file's header. The `gguf` library is optional, and takes 20 seconds to parse a large vocabulary."""

import os
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

DAMAGED = (struct.error, KeyError, ValueError, OverflowError, RecursionError)
"""What reading a damaged header raises."""
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In PyTorch's order."""
    type_number: int
    offset: int
    """From the start of the tensors' data."""


class Header:
    """Reads a header in the order in which it is stored: first `fields`, and then `tensors`."""

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size
        magic, version, self._tensor_count, self._field_count = struct.unpack("<4sIQQ", file.read(24))
        if magic != b"GGUF" or version not in (2, 3):
            raise ValueError("it is no little-endian GGUF file of version 2 or 3")

    def fields(self) -> Iterator[tuple[str, Any]]:
        for _ in range(self._field_count):
            key = self._text()
            yield key, self._values(self._number("I"), 1)[0]

    def tensors(self) -> Iterator[TensorEntry]:
        for _ in range(self._tensor_count):
            name = self._text()
            sizes = self._numbers("Q", self._number("I"))
            yield TensorEntry(name, sizes[::-1] or (1,), self._number("I"), self._number("Q"))

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._text() for _ in range(count)]
        if kind == _ARRAY:
            return [self._values(self._number("I"), self._number("Q")) for _ in range(count)]
        return list(self._numbers(_NUMBERS[kind], count))

    def _text(self) -> str:
        return self._bytes(self._number("Q")).decode(errors="replace")

    def _number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout)))

    def _bytes(self, count: int) -> bytes:
        data = self._file.read(min(count, self._size))
        if len(data) < count:
            raise ValueError("it ends within its header")
        return data
