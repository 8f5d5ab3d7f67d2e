"""The `file` engine: token IDs that another program wrote, as .json, .npy or raw .i32."""

import io
from pathlib import PurePath
from typing import Any

import numpy as np

from parity.engines.base import Engine, EngineSettings, Job
from parity.errors import BadInput, CannotRun, EngineFailure, brief
from parity.judge.sanity import end_of
from parity.store.host.files import read_bytes
from parity.store.records.codec import convert, parse_json
from parity.store.records.oracle import Ints
from parity.store.records.receipt import Identity
from parity.store.records.row import Reported
from parity.store.records.trace import Output, Request
from parity.store.workspace.source import hash_of_dump

PADDING = -1


class FileSettings(EngineSettings):
    path: str | None = None
    ignore_eos: bool = False
    """The engine that wrote the dump went on after its end token, so what follows that token is dropped."""
    reported: Reported | None = None


class FileEngine(Engine):
    settings_type = FileSettings
    config: FileSettings
    resumable = False
    gives_logprobs = False

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self._rows: list[list[int]] = []
        self._hash: str | None = None

    def start(self) -> None:
        if not (name := self.config.path):
            raise BadInput("the file engine needs a `path`: the dump to judge.")
        if not (path := self.job.workspace.root / name).is_file():
            raise CannotRun(f"no dump at {name}. Have the engine write it first.")
        data, wanted = read_bytes(path), self.job.prompt_count
        self._rows = parse_dump(data, name, wanted)
        self._hash = hash_of_dump(name, data)
        if len(self._rows) > wanted:
            raise EngineFailure("long-output", f"{name} has {len(self._rows)} outputs for {wanted} prompts")

    def decode(self, requests: list[Request]) -> list[Output]:
        return [Output.of(self._ids(request)) for request in requests]

    def _ids(self, request: Request) -> list[int]:
        ids = self._rows[request.index] if request.index < len(self._rows) else []
        if self.config.ignore_eos:
            return ids[: end_of(ids, self.job.eos_ids)]
        return ids

    def identity(self) -> Identity:
        target = self.job.target
        executable = self.config.reported and self.config.reported.executable_sha256
        executables = {"reported": executable} if executable else {}
        # A dump says nothing of where it was made, so only the target can name its platform.
        return Identity(target.platform or target.backend, executables=executables, dump=self._hash)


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
