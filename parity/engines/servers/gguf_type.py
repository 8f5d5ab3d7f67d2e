"""The dtype or quantization of a served GGUF file."""

import os
import re
from pathlib import Path

from parity.engines.gguf_header import DAMAGED, Header

# llama.cpp keeps its KV cache in float16 unless told otherwise, and no server shows whether it was.
_DTYPES = {"F32": "float16", "F16": "float16", "BF16": "bfloat16"}
_FILE_TYPES = {0: "F32", 1: "F16", 32: "BF16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1"} | dict(
    enumerate(("Q2_K", "Q3_K_S", "Q3_K_M", "Q3_K_L", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K"), start=10)
)
_IN_A_NAME = re.compile(r"(?<![A-Z0-9])(B?F16|F32|[IT]?Q\d(?:_[A-Z0-9]{1,3})+|MXFP4)(?![A-Z0-9])")


def precision_of(file_type: str | None) -> tuple[str | None, str | None]:
    """Return the dtype and the quantization for a file type such as "F16" or "Q4_K_M". At most one is given."""
    if not file_type or file_type.lower() == "unknown":
        return None, None
    return (_DTYPES[file_type], None) if file_type in _DTYPES else (None, file_type)


def file_type_of(source: str, *, is_local: bool) -> str | None:
    """Return a GGUF file's type: from its header if the file is on this machine, and otherwise from its name."""
    path = Path(source)
    found = _IN_A_NAME.search(path.name.upper())
    named = found[1] if found else None
    if not (is_local and path.is_absolute() and os.path.isfile(path)):  # noqa: PTH113 (it never raises)
        return named
    try:
        with path.open("rb") as file:
            number = next((value for key, value in Header(file).fields() if key == "general.file_type"), None)
    except (OSError, *DAMAGED):
        return None
    if number is None or number in _FILE_TYPES:
        return named if number is None else _FILE_TYPES[number]
    return named if named and named not in _DTYPES else f"GGUF file type {number}"
