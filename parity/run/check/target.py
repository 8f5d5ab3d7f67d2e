"""Turning the options of a check into an ordinary target, with whatever the engine shows of itself filled in."""

import operator
import os
import shlex
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args
from urllib.parse import urlsplit

from msgspec.structs import replace

from parity.engines.base import Job
from parity.engines.file import parse_dump
from parity.engines.follow import free_run
from parity.engines.registry import engine_class, standard_dtype
from parity.engines.servers.detect import Detected, detect
from parity.engines.servers.openai import OpenAiEngine
from parity.engines.servers.served import hidden_size_of, read_config, vocabulary_fits
from parity.errors import BadInput, CannotRun, EngineFailure, unknown
from parity.reference.quantization.formats.settings import folder_settings, quantization_settings
from parity.run.check.request import CheckRequest
from parity.run.stages.entry import KEY_VARIABLE
from parity.store.host.console import note
from parity.store.host.files import read_bytes
from parity.store.records.codec import plain
from parity.store.records.golden import Expected
from parity.store.records.quantization import CacheType
from parity.store.records.row import REFERENCE_DTYPES, Backend, Pin, Target
from parity.store.records.target_table import make_target
from parity.store.records.trace import Request
from parity.store.workspace.quantized import locate
from parity.store.workspace.root import Workspace

_ON_LOAD = "fp8"
_BY_PRECISION = ("bfloat16", "float16", "float32")
_SAY_DTYPE = f"Pass --dtype with the one that it computes in: {', '.join(REFERENCE_DTYPES)}."
_CONTEXT_SETTINGS = {
    "llama-cpp": "a larger --ctx-size (each of its --parallel slots gets a share)",
    "vllm": "a larger --max-model-len",
    "sglang": "a larger --context-length",
    "ollama": "a larger OLLAMA_CONTEXT_LENGTH",
}


@dataclass(slots=True)
class FoundServer:
    key_variable: str | None
    facts: Detected
    concurrency: int | None
    first_failure: str | None = None
    """What was wrong with its reply to `try_one_token`."""

    @classmethod
    def at(cls, url: str, request: CheckRequest, engine: str | None = None, name: str | None = None) -> "FoundServer":
        """Ask a server what it is. `engine` and `name` are its kind and its name for the model, if they are known."""
        variable = request.api_key_env or (KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None)
        facts = detect(url, variable, engine=engine, model=name or request.model, required=bool(name))
        shown = [facts.quantization or facts.dtype, facts.context and f"a context of {facts.context:,}"]
        note(f"found {', '.join(map(str, filter(None, [facts.engine, facts.runtime.get('version'), *shown])))}")
        return cls(variable, facts, request.concurrency)

    def target_keys(self, name: str | None = None) -> dict[str, Any]:
        keys: dict[str, Any] = {
            "url": self.facts.url,
            "model": name or self.facts.model,
            "api_key_env": self.key_variable,
        }
        keys |= {"engine": self.facts.engine, "batch_size": self.concurrency}
        return {key: value for key, value in keys.items() if value}

    def check_model(self, request: CheckRequest, config: dict[str, Any]) -> None:
        """Refuse a server whose model has another shape than `config` describes, or is from another repository."""
        facts, model = self.facts, request.model
        shapes = {
            "a vocabulary of": (facts.vocab_size, config.get("vocab_size"), vocabulary_fits),
            "a hidden size of": (facts.hidden_size, hidden_size_of(config), operator.eq),
        }
        for what, (found, expected, fits) in shapes.items():
            if found and expected and not fits(found, expected):
                held = facts.model or next(iter(facts.names), None) or "its model"
                raise CannotRun(
                    f"the server at {facts.url} holds another model: {held} has {what} {found:,}, and {model} has "
                    f"{expected:,}. Give --model the checkpoint that the server's model was made from."
                )
        if request.quantized or facts.quantization or request.served_model or Path(model).expanduser().is_dir():
            return
        if facts.repo and not facts.holds(model):
            raise CannotRun(
                f"the server at {facts.url} holds another model: {facts.repo}, and not {model}. Pass --model "
                f"{facts.repo}. If that is a quantized copy of {model}, pass --quantized {facts.repo} instead, and if "
                f"it is an exact one, --served-model {facts.model or facts.repo}."
            )

    def fits(self, prompt: Expected) -> bool:
        return not self.facts.context or _length(prompt) <= self.facts.context

    def check_context(self, prompts: list[Expected]) -> None:
        facts, longest = self.facts, max(prompts, key=_length)
        if not self.fits(longest):
            setting = _CONTEXT_SETTINGS.get(facts.engine, "a larger context")
            raise CannotRun(
                f"the context of the server at {facts.url} is too small. It holds {facts.context:,} tokens, and "
                f"the longest prompt has {len(longest.prompt_ids):,} with {longest.tokens:,} more to generate. Start "
                f"the server with {setting}, or ask for fewer --tokens."
            )

    def try_one_token(self, job: Job, prompt: Expected) -> None:
        """Raise what a run would if the server refuses such requests. A wrong reply is left for the run to judge."""
        try:
            with engine_class(job.target.engine)(job) as engine:
                problems = free_run(engine, [replace(prompt, tokens=1)], [0], "asking for one token").problems
            self.first_failure = problems[0].message if problems else None
        except EngineFailure as failure:
            self.first_failure = str(failure)


def _length(prompt: Expected) -> int:
    return len(prompt.prompt_ids) + prompt.tokens


def engine_keys(request: CheckRequest, server: FoundServer | None, prompt_count: int) -> dict[str, Any]:
    """Return the target's keys that say how to reach the engine. This needs no model, so it finds a typo at once."""
    if request.dtype:
        _known_dtype(request.dtype)
    if request.kv_cache and request.kv_cache not in get_args(CacheType):
        raise unknown("type", request.kv_cache, get_args(CacheType), "--kv-cache")
    if server:
        return server.target_keys(request.served_model)
    if request.files:  # nothing shows whether this engine sums attention in float16
        return {"engine": "transcripts", "attention_sums": "float16"}
    if request.dump:
        rows = parse_dump(read_bytes(request.dump), str(request.dump), prompt_count)
        if len(rows) != prompt_count:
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
    request: CheckRequest,
    keys: dict[str, Any],
    server: FoundServer | None,
    pin: Pin,
    files: dict[str, Path],
    *,
    needs_dtype: bool,
) -> Target:
    """Return the target of this check. `files` are those of the pin."""
    keys = {"attention_sums": request.attention_sums, "kv_cache": request.kv_cache} | keys
    keys |= {"backend": request.backend or "cpu", "logprobs": request.logprobs, "long_prompt": request.long_prompt}
    keys |= {"sampler": plain(request.sampler), "soak": plain(request.soak)}
    cache = server.facts.runtime.get("kv_cache_dtype") if server else None
    if not request.kv_cache and cache in get_args(CacheType):
        note(f"the server says that its KV cache is {cache}, so the reference rounds its own alike")
        keys["kv_cache"] = cache
    quantized = _quantized(request, server, files)
    if quantized:
        keys["quantize_on_load" if quantized == _ON_LOAD else "quantized"] = quantized
    shown = server.facts.dtype if server else None
    if request.command:
        asks = not (request.dtype or quantized)
        shown = _start_program(make_target(dtype="float32", **keys), pin, asks_dtype=asks)
    dtype = request.dtype or shown or (quantized and _dtype_of_activations(quantized, files))
    if not (dtype or needs_dtype):
        note("no --dtype is given, so the engine may round as coarsely as bfloat16 does")
        dtype = "bfloat16"
    if not dtype:
        what = "a dump" if request.dump else "the server" if server else "the program's reply"
        raise BadInput(f"{what} does not show the engine's dtype. {_SAY_DTYPE}")
    return make_target(dtype=_known_dtype(dtype), **keys)


def shows_only_text(workspace: Workspace, pin: Pin, target: Target) -> bool:
    """Return whether a server of no known kind lacks what it takes to follow the oracle token by token."""
    if target.engine != "openai":
        return False
    with OpenAiEngine(Job(workspace, pin, target)) as engine, suppress(EngineFailure):  # the run will report that
        return not engine.shows_tokens()
    return False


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
        return _absolute(request.model) if request.files and quantization_settings(files) else None
    method, file = server.facts.quantization, server.facts.file
    if method and file and (file.is_file() or folder_settings(file)):
        note(f"the reference takes its weights from the server's file, {file}")
        return str(file)
    if quantization_settings(files) and server.facts.engine not in ("llama-cpp", "ollama"):
        note(f"{request.model} is quantized, so the reference rounds its activations as a server does")
        return str(files["config.json"].parent) if request.revision else _absolute(request.model)
    if method == _ON_LOAD and (file or server.facts.holds(request.model)):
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


def trusted_target(request: CheckRequest, trusted: FoundServer, target: Target) -> Target:
    """Return the target that reaches the trusted server, unless a comparison with it could give no sound verdict."""
    if target.url and _places(trusted.facts.url) & _places(target.url):
        raise BadInput("--url and --reference-url are the same server, so the comparison would show nothing.")
    if target.is_quantized or trusted.facts.quantization:
        raise BadInput(
            "--reference-url cannot compare quantized weights or caches. Leave it out, and check each server alone."
        )
    if request.has_only_ids and target.dtype != "float32":
        raise BadInput(f"--reference-url needs log-probabilities to compare in {target.dtype}. Leave it out.")
    dtype = target.dtype if request.dtype else trusted.facts.dtype or target.dtype
    if _BY_PRECISION.index(dtype) < _BY_PRECISION.index(target.dtype):
        raise BadInput(
            f"the reference server computes in {dtype}, which is coarser than the engine's {target.dtype}. "
            f"Swap the two, or pass --dtype {dtype}."
        )
    backend = next((each for each in get_args(Backend) if each == trusted.facts.device), "cpu")
    return make_target(backend=backend, dtype=dtype, **trusted.target_keys())


def _places(url: str) -> set[tuple[str, int, str]]:
    """Return each address, port and path that a URL leads to. All of this machine's addresses count as one."""
    parts = urlsplit(url)
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    try:
        addresses = [(family, str(address[0])) for family, *_, address in socket.getaddrinfo(host, port)]
    except socket.gaierror:  # only a proxy knows this name
        return {(host, port, parts.path)}
    return {("here" if _is_own(family, address) else address, port, parts.path) for family, address in addresses}


def _is_own(family: socket.AddressFamily, address: str) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
