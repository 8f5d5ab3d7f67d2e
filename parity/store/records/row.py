"""A row: which model, which prompts, and the ways to run it."""

import json
import re
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, structs

from parity.store.records.codec import FORMAT, Name, Record, Sha256, TokenId
from parity.store.records.judgement import StageName
from parity.store.records.quantization import CacheType
from parity.store.records.sampler import Sampler

Backend = Literal["cpu", "cuda", "rocm"]
Gate = Literal["exact", "calibrated"]
Limit = Annotated[float, Meta(gt=0, le=1e6)]
Tokens = Annotated[int, Meta(ge=1, le=65536)]
Argv = Annotated[list[str], Meta(min_length=1)]

REFERENCE_DTYPES = ("float32", "bfloat16", "float16")
DEFAULT_TOKENS = 32
_FLASH_ATTENTION_OFF = re.compile(
    r"(?<!\S)(-fa|--flash-attn|LLAMA_ARG_FLASH_ATTN|OLLAMA_FLASH_ATTENTION)[ =](off|disabled|false|0)(?!\S)"
)


class Seeded(Record):
    """Synthetic weights, made from a seed for the Qwen3 in `config`, or for the tiny model in `folder`."""

    seed: Annotated[int, Meta(ge=0)]
    config: dict[str, Any] = {}
    folder: str | None = None
    """Where the workspace keeps the model's other files, and the recipe of its weights."""

    def __post_init__(self) -> None:
        if bool(self.config) == (self.folder is not None):
            raise ValueError("Give exactly one of 'config' and 'folder'")
        if self.folder is not None and (not self.folder.startswith("specs/") or ".." in self.folder.split("/")):
            raise ValueError("'folder' must lie under specs/")


class Pin(Record):
    """The hashes in `files` decide which model this is. The other fields only say where to find it."""

    files: dict[str, Sha256] = {}
    repo: str | None = None
    revision: str | None = None
    path: str | None = None
    seeded: Seeded | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        if sum(source is not None for source in (self.repo, self.path, self.seeded)) > 1:
            raise ValueError("Give only one of 'repo', 'path' and 'seeded'")
        for name in self.files:
            if name.startswith("/") or ".." in name.split("/"):
                raise ValueError(f"The pinned file '{name}' lies outside the model's folder")


class Case(Record):
    prompts: str
    tokens: Tokens = DEFAULT_TOKENS

    def __post_init__(self) -> None:
        if not self.prompts.startswith("specs/") or {"..", ".", ""} & set(self.prompts.split("/")):
            raise ValueError("'prompts' must name a file under specs/, where the guard protects it")


class Prompt(Record):
    """One line of a prompt file."""

    text: Annotated[str, Meta(min_length=1)] | None = None
    ids: Annotated[list[TokenId], Meta(min_length=1)] | None = None
    messages: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = None
    tokens: Tokens | None = None
    batch: str | None = None
    """Neighbouring prompts with the same label are sent together, and apart from the others."""

    def __post_init__(self) -> None:
        if sum(form is not None for form in (self.text, self.ids, self.messages)) != 1:
            raise ValueError("Give exactly one of 'text', 'ids' and 'messages'")
        if re.search(r"[\ud800-\udfff]", json.dumps([self.text, self.messages, self.batch], ensure_ascii=False)):
            raise ValueError("The text holds half of a surrogate pair, which is no character")


class Limits(Record):
    """All in nats. Those left out follow from `drift`, or from the reference's noise."""

    drift: Limit | None = None
    prompt_drift: Limit | None = None
    stretch_drift: Limit | None = None
    gap: Limit | None = None
    fingerprint: Limit | None = None


class Reported(Record):
    """Where a dump came from, when somebody else ran the engine."""

    source: str
    revision: str | None = None
    executable_sha256: Sha256 | None = None


class SoakLength(Record):
    requests: Annotated[int, Meta(ge=1, le=10**8)]


class Target(Record):
    """The keys that every target has. Each engine declares its own, in an `EngineSettings` record."""

    engine: str
    backend: Backend
    dtype: Name
    description: str = ""
    gate: Gate | None = None
    limits: Limits = Limits()
    batch_size: Annotated[int, Meta(ge=1, le=4096)] = 16
    timeout: Limit = 600.0
    artifacts: dict[str, Sha256] = {}
    logprobs: bool = True
    score: bool = True
    """Whether the reference scores the text of an engine that gives only IDs, where the weights are at hand."""
    cases: Annotated[list[str], Meta(min_length=1)] | None = None
    platform: Name | None = None
    runtime: Name | None = None
    reprompts: Annotated[int, Meta(ge=0, le=4096)] | None = None
    """The most times that a prompt is sent again. By default that goes on until all is judged or the run has failed."""
    build: Argv | None = None
    required: bool = False
    """Wherever its backend's device is present, a run in which this target does not really run exits with 3."""
    sources: Annotated[list[Annotated[str, Meta(pattern=r"^[^\x00]+\Z")]], Meta(min_length=1)] | None = None
    """Globs for the files whose change makes a pass stale. The default is the repository, less parity's folders."""
    quantized: Annotated[str, Meta(pattern=r"^[^\x00]+\Z")] | None = None
    """The file, folder or hub name of the quantized weights that it runs. `dtype` is then that of its activations."""
    quantize_on_load: Literal["fp8"] | None = None
    """The type to which the engine rounds the pinned weights as it loads them, and its activations."""
    kv_cache: CacheType | None = None
    """The type of its KV cache, if that is quantized."""
    attention_sums: Literal["float16", "float32"] | None = None
    """What a float16 engine keeps attention's running sum in. The default is float32, but for llama.cpp's servers."""
    stages: Annotated[list[StageName], Meta(min_length=1)] | None = None
    """The stages of `parity check` that a run of its server has. The default is `model` alone."""
    soak: SoakLength | None = None
    sampler: Sampler = Sampler()
    """The settings that its server is meant to apply where a request names none."""
    long_prompt: Annotated[int, Meta(ge=64, le=2**24)] | None = None
    """The length in tokens of the longest prompt that the stage `chat` tries."""
    text_only: bool = False
    """Its server shows no tokens on a route without a template, so even the stage `model` judges replies as text."""
    env: dict[str, str] = {}
    options: dict[str, Any] = {}
    """Free-form settings, for an engine or a kind of row that declares none of its own."""

    # Only an engine that declares one of these takes it. Each means the same to all that do, so parity can act on it
    # without loading the engine.
    command: Argv | None = None
    serve: Argv | None = None
    url: str | None = None
    api_key_env: str | None = None
    path: str | None = None
    reported: Reported | None = None

    @property
    def is_quantized(self) -> bool:
        """Whether its weights or its KV cache are quantized, so that it has a golden of its own."""
        return bool(self.quantized or self.quantize_on_load or self.kv_cache)

    @property
    def sums_in_float16(self) -> bool:
        """Whether it declares that, or is llama.cpp, which does so unless its flash attention is off on a CPU."""
        if self.attention_sums:
            return self.attention_sums == "float16"
        settings = " ".join([*(self.program or ()), *(f"{name}={value}" for name, value in self.env.items())])
        is_plain = self.backend == "cpu" and _FLASH_ATTENTION_OFF.search(settings)
        return self.engine in ("llama-cpp", "ollama") and not is_plain

    def as_shown(self, runtime: dict[str, Any]) -> Self:
        """Return this target with what its engine showed of itself: the OpenAI route may lead to llama.cpp too."""
        is_llama_cpp = self.engine == "openai" and runtime.get("owner") == "llamacpp"
        return structs.replace(self, attention_sums=self.attention_sums or "float16") if is_llama_cpp else self

    @property
    def program(self) -> list[str] | None:
        """The command that parity starts for this target, if it starts one."""
        return self.command or self.serve

    @property
    def dump(self) -> str | None:
        """The file of token IDs that this target reads, if it reads one."""
        return self.path

    @property
    def patch_function(self) -> str | None:
        """The function that patches this target's model, as FILE:FUNCTION, if it has one."""
        return None

    @property
    def borrows_server(self) -> bool:
        """Whether its server is already running, so that parity neither built nor started it."""
        return bool(self.url and not self.program)

    def with_program(self, argv: list[str]) -> Self:
        """Return this target with another command line in place of `program`."""
        return structs.replace(self, command=argv) if self.command else structs.replace(self, serve=argv)


SHARED_ENGINE_KEYS = frozenset({"env", "options", "command", "serve", "url", "api_key_env", "path", "reported"})
"""The fields of `Target` that a row may set only for an engine that declares them."""


class Row(Record):
    model: Pin = Pin()
    kernel: Name | None = None
    """The task under specs/kernels/, for a row that tracks a kernel in place of a model."""
    kind: Name | None = None
    """The kind of a row that is neither a model nor a kernel. Its settings are in `options`."""
    options: dict[str, Any] = {}
    cases: dict[Name, Case] = {}
    targets: dict[Name, Target] = {}
    owner: str = ""
    description: str = ""
    format: int = FORMAT


Suite = dict[str, list[Prompt]]
"""A row's prompts by case, each with its `tokens` filled in."""
