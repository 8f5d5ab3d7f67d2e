"""Turning the options of a check into an ordinary target, with whatever the engine shows of itself filled in."""

import shlex
from pathlib import Path
from typing import Any, get_args

from parity.engines.base import Job
from parity.engines.dumps import parse_dump
from parity.engines.registry import engine_class, standard_dtype
from parity.engines.servers.served import read_config
from parity.errors import BadInput, CannotRun, EngineFailure, unknown
from parity.reference.quantization.formats.settings import folder_settings, quantization_settings
from parity.run.check.request import CheckRequest
from parity.run.check.server import FoundServer
from parity.store.host.console import note
from parity.store.host.files import read_bytes
from parity.store.records.quantization import CacheType
from parity.store.records.row import REFERENCE_DTYPES, Pin, Target
from parity.store.records.target_table import make_target
from parity.store.records.trace import Request
from parity.store.workspace.quantized import locate
from parity.store.workspace.root import Workspace

_ON_LOAD = "fp8"
_SAY_DTYPE = f"Pass --dtype with the one that it computes in: {', '.join(REFERENCE_DTYPES)}."


def engine_keys(request: CheckRequest, server: FoundServer | None, prompt_count: int) -> dict[str, Any]:
    """Return the target's keys that say how to reach the engine. This needs no model, so it finds a typo at once."""
    if request.dtype:
        _known_dtype(request.dtype)
    if request.kv_cache and request.kv_cache not in get_args(CacheType):
        raise unknown("type", request.kv_cache, get_args(CacheType), "--kv-cache")
    if server:
        return server.target_keys(request.served_model)
    if request.dump:
        if len(rows := parse_dump(read_bytes(request.dump), str(request.dump), prompt_count)) != prompt_count:
            raise BadInput(f"{request.dump} has {len(rows)} outputs, and {request.prompts} has {prompt_count} prompts.")
        return {"engine": "file", "path": str(request.dump)}
    try:
        argv = shlex.split(request.command or "")
    except ValueError as error:
        raise BadInput(f"cannot split --command into words: {str(error).lower()}.") from None
    if not argv:
        raise BadInput("--command is empty. Give the program to run, with its arguments, as one quoted string.")
    return {"engine": "command", "command": argv}


def check_target(
    request: CheckRequest, keys: dict[str, Any], server: FoundServer | None, pin: Pin, files: dict[str, Path]
) -> Target:
    """Return the target of this check. `files` are those of the pin."""
    keys = keys | {"backend": request.backend or "cpu", "logprobs": request.logprobs}
    keys |= {"attention_sums": request.attention_sums, "kv_cache": request.kv_cache}
    if server and not request.kv_cache and server.facts.kv_cache in get_args(CacheType):
        note(f"the server says that its KV cache is {server.facts.kv_cache}, so the reference rounds its own alike")
        keys["kv_cache"] = server.facts.kv_cache
    quantized = _quantized(request, server, files)
    if quantized:
        keys["quantize_on_load" if quantized == _ON_LOAD else "quantized"] = quantized
    shown = server.facts.dtype if server else None
    if request.command:
        asks = not (request.dtype or quantized)
        shown = _start_program(make_target(dtype="float32", **keys), pin, asks_dtype=asks)
    if not (dtype := request.dtype or shown or (quantized and _dtype_of_activations(quantized, files))):
        what = "a dump" if request.dump else "the server" if server else "the program's reply"
        raise BadInput(f"{what} does not show the engine's dtype. {_SAY_DTYPE}")
    return make_target(dtype=_known_dtype(dtype), **keys)


def _known_dtype(name: str) -> str:
    if (dtype := standard_dtype(name)) not in REFERENCE_DTYPES:
        error = unknown("dtype", name, REFERENCE_DTYPES)
        raise BadInput(f"{error} For quantized weights, pass --quantized FILE.")
    return dtype


def _quantized(request: CheckRequest, server: FoundServer | None, files: dict[str, Path]) -> str | None:
    """Return the quantized weights that the engine runs, as an absolute path or a hub name, or else _ON_LOAD."""
    if request.quantized:
        return _absolute(request.quantized)
    if not server:
        return None
    method, file = server.facts.quantization, server.facts.file
    if method and file and (file.is_file() or folder_settings(file)):
        note(f"the reference takes its weights from the server's file, {file}")
        return str(file)
    if quantization_settings(files) and server.facts.engine not in ("llama-cpp", "ollama"):
        note(f"{request.model} is quantized, so the reference rounds its activations as a server does")
        return str(files["config.json"].parent) if request.revision else _absolute(request.model)
    if method == _ON_LOAD and (file or server.holds(request.model)):
        note("the server rounds the model's weights to FP8 as it loads them, so the reference allows for that")
        return _ON_LOAD
    if method:
        raise BadInput(
            f"the server's weights are quantized ({method}), and the reference must run the same ones. "
            "Pass --quantized with their file, folder or hub name, or with fp8 if the server rounds them on load."
        )
    return None


def _absolute(name: str) -> str:
    path = Path(name).expanduser()
    return str(path.absolute()) if path.exists() else name


def _dtype_of_activations(quantized: str, files: dict[str, Path]) -> str:
    """A file is a GGUF, which llama.cpp runs with a float16 cache. A checkpoint runs in the model's own dtype."""
    if quantized != _ON_LOAD and locate(Workspace(Path.cwd()), quantized).is_file():
        return "float16"
    config = read_config(files["config.json"])
    return str(config.get("dtype") or config.get("torch_dtype") or "float32")


def _start_program(target: Target, pin: Pin, *, asks_dtype: bool) -> str | None:
    """Check that the program exists. If `asks_dtype`, decode one token, and return the dtype that its reply reports."""
    with engine_class(target.engine)(Job(Workspace(Path.cwd()), pin, target)) as engine:
        if not asks_dtype:
            return None
        try:
            engine.decode([Request([0], 1)])
        except EngineFailure as failure:
            if failure.code != "wrong-device":
                raise CannotRun(f"the program failed when it was asked for one token: {failure}") from None
        dtype = engine.identity().runtime.get("dtype")
    return None if dtype is None else str(dtype)
