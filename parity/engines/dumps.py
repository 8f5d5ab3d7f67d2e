"""Reading token IDs that another program wrote: .json, .npy or raw .i32."""

import io
from pathlib import PurePath
from typing import Any

import numpy as np

from parity.errors import BadInput, brief
from parity.store.records.codec import convert, parse_json
from parity.store.records.oracle import Ints

PADDING = -1


def parse_dump(data: bytes, where: str, prompt_count: int) -> list[list[int]]:
    """Return a list of IDs for each prompt, without the padding."""
    suffix = PurePath(where).suffix.lower()
    if suffix == ".json":
        rows = _json_rows(parse_json(data, where), where)
    elif suffix in (".npy", ".i32"):
        array = parse_npy(data, where) if suffix == ".npy" else parse_i32(data, where)
        if array.ndim == 1 and array.size % prompt_count == 0:
            array = array.reshape(prompt_count, array.size // prompt_count)
        if array.ndim != 2:
            raise BadInput(f"{where} has shape {list(array.shape)}, which is not {prompt_count} equal rows of IDs.")
        rows = array.tolist()
    else:
        raise BadInput(f"{where}: a dump's name must end in .json, .npy or .i32.")
    return [without_padding(row) for row in rows]


def parse_npy(data: bytes, where: str) -> Ints:
    try:
        array: Ints = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except Exception as error:  # a damaged header reaches Python's own tokenizer, with errors of its own
        raise BadInput(f"{where} is not a readable .npy array ({brief(error, 120)}).") from None
    if array.dtype.kind not in "iu":
        raise BadInput(f"{where} holds {array.dtype} values, and token IDs are integers.")
    return array


def parse_i32(data: bytes, where: str) -> Ints:
    if len(data) % 4:
        raise BadInput(f"{where} has {len(data)} bytes, which is no whole number of 32-bit IDs.")
    ids = np.frombuffer(data, "<i4")
    # The upper half of a 64-bit ID is 0, and that of the padding is -1.
    if len(ids) >= 8 and ids.max() > 0 and np.array_equal(ids[1::2], ids[::2] >> 31):
        raise BadInput(
            f"{where} seems to hold 64-bit integers, since every other ID is 0. Write int32, or a .npy file."
        )
    return ids


def _json_rows(value: Any, where: str) -> list[list[int]]:
    """Return the IDs from a list for each prompt, from one flat list, or from a reply of the command engine."""
    if isinstance(value, dict) and isinstance(value.get("outputs"), list):
        value = value["outputs"]
    if isinstance(value, list) and value:
        flat = isinstance(value[0], int)
        value = [value] if flat else [row.get("ids") if isinstance(row, dict) else row for row in value]
    return convert(value, list[list[int]], f"{where} (a list of IDs for each prompt)")


def without_padding(row: list[int]) -> list[int]:
    row = list(row)
    while row and row[-1] == PADDING:
        row.pop()
    return row
