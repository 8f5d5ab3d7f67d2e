"""The dtype or quantization of a served GGUF file."""

import os
import re
import struct
from pathlib import Path
from typing import BinaryIO

# llama.cpp keeps its KV cache in float16 unless told otherwise, and no server shows whether it was.
_DTYPES = {"F32": "float16", "F16": "float16", "BF16": "bfloat16"}
_FILE_TYPES = {0: "F32", 1: "F16", 32: "BF16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1"} | dict(
    enumerate(("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"), start=10)
)
_IN_A_NAME = re.compile(r"(?<![A-Z0-9])(B?F16|F32|[IT]?Q\d(?:_[A-Z0-9]{1,3})+|MXFP4)(?![A-Z0-9])")
_STRING, _ARRAY = 8, 9
_VALUE_SIZES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}


def precision_of(file_type: str | None) -> tuple[str | None, str | None]:
    """Return the dtype and the quantization for a file type such as "F16" or "Q4_K_M". At most one is given."""
    if not file_type or file_type.lower() == "unknown":
        return None, None
    return (_DTYPES[file_type], None) if file_type in _DTYPES else (None, file_type)


def file_type_of(source: str, *, is_local: bool) -> str | None:
    """Return a GGUF file's type: from its header if the file is on this machine, and otherwise from its name."""
    path = Path(source)
    named = found[1] if (found := _IN_A_NAME.search(path.name.upper())) else None
    if not (is_local and path.is_absolute() and os.path.isfile(path)):  # noqa: PTH113 (it never raises)
        return named
    try:
        with path.open("rb") as file:
            number = _read_file_type(file)
    except (OSError, struct.error, KeyError, ValueError, OverflowError):
        return None
    if number is None or number in _FILE_TYPES:
        return named if number is None else _FILE_TYPES[number]
    return named if named and named not in _DTYPES else f"GGUF file type {number}"


def _read_file_type(file: BinaryIO) -> int | None:
    """Read `general.file_type` alone. The gguf package is optional, and takes seconds to parse the vocabulary."""

    def number(layout: str) -> int:
        return int(struct.unpack(layout, file.read(struct.calcsize(layout)))[0])

    def skip(kind: int, count: int = 1) -> None:
        if kind not in (_STRING, _ARRAY):
            file.seek(count * _VALUE_SIZES[kind], os.SEEK_CUR)
            return
        for _ in range(count):
            if kind == _STRING:
                file.seek(number("<Q"), os.SEEK_CUR)
            else:
                skip(number("<I"), number("<Q"))

    if file.read(16)[:4] != b"GGUF":
        raise ValueError("not a GGUF file")
    for _ in range(number("<Q")):
        key, kind = file.read(min(number("<Q"), 1 << 16)), number("<I")
        if key == b"general.file_type":
            return number("<I")
        skip(kind)
    return None
