"""The `vllm` engine: /v1/completions with vLLM's extensions for token IDs."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from parity.engines.registry import standard_dtype
from parity.engines.replies import Scored, excerpt, output_of, parse_reply
from parity.engines.servers.engine import ServerEngine
from parity.engines.servers.http import ServerClient
from parity.engines.servers.served import Served, hidden_size_of, read_config
from parity.errors import BadInput, EngineFailure
from parity.store.records.trace import Output, Request

_MINUS_INFINITY = -9999.0
# The settings that bear on numerics, each with its place in the configuration that a server in development mode shows.
_RECORDED = {
    "dtype": ("model_config", "dtype"),
    "quantization": ("model_config", "quantization"),
    "kv_cache_dtype": ("cache_config", "cache_dtype"),
    "attention_backend": ("attention_config", "backend"),
    "speculative_method": ("speculative_config", "method"),
}


class _VllmModel(msgspec.Struct):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _VllmModelList(msgspec.Struct):
    data: list[_VllmModel]


class _VllmVersion(msgspec.Struct):
    version: str | None = None


class _VllmLogprobs(msgspec.Struct):
    top_logprobs: list[dict[str, float | None] | None] = []


class _VllmChoice(msgspec.Struct):
    token_ids: list[int] | None = None
    prompt_token_ids: list[int] | None = None
    logprobs: _VllmLogprobs | None = None
    finish_reason: str | None = None


class _VllmCompletion(msgspec.Struct):
    choices: Annotated[list[_VllmChoice], msgspec.Meta(min_length=1, max_length=1)]


def describe(client: ServerClient, wanted: str | None, *, required: bool = False) -> Served:
    models = (client.ask(_VllmModelList, "/v1/models") or _VllmModelList([])).data
    version = (client.ask(_VllmVersion, "/version") or _VllmVersion()).version
    if not models:
        return Served({"version": version}, model=wanted)
    # Another kind of server may list many models, and what to say of that is that it is not vLLM.
    model = _choose(models, wanted, may_differ=required or not version)
    source, settings = model.root or model.id, _settings(client)
    is_here = client.connection.is_local and Path(source).is_absolute()
    config = read_config(Path(source, "config.json")) if is_here else {}
    quantization = settings.get("quantization") or (config.get("quantization_config") or {}).get("quant_method")
    return Served(
        {"version": version, "model": source, "context": model.max_model_len, **settings},
        [each.id for each in models],
        source,
        model=model.id,
        context=model.max_model_len,
        dtype=None if quantization or "dtype" not in settings else standard_dtype(settings["dtype"]),
        quantization=quantization,
        hidden_size=hidden_size_of(config),
    )


def _choose(models: list[_VllmModel], wanted: str | None, *, may_differ: bool) -> _VllmModel:
    """Return the wanted model from the server's list, which has an entry for each alias and adapter."""
    named = [each for each in models if each.id == wanted]
    named = named or [each for each in models if wanted and each.root == wanted]
    if not named and not may_differ and len({each.root or each.id for each in models}) > 1:
        raise BadInput(f"the server holds {', '.join(each.id for each in models)}. Name one in the target's `model`.")
    return (named or models)[0]


def _settings(client: ServerClient) -> dict[str, str]:
    """Return the settings in force, which vLLM shows only with VLLM_SERVER_DEV_MODE=1."""
    config = client.peek("/server_info?config_format=json").get("vllm_config")
    if not isinstance(config, dict):
        return {}
    sections = {name: table for name, table in config.items() if isinstance(table, dict)}
    values = {name: sections.get(section, {}).get(key) for name, (section, key) in _RECORDED.items()}
    return {name: value for name, value in values.items() if isinstance(value, str)}


class VllmEngine(ServerEngine):
    route = "/v1/completions"
    kind = "vllm"
    context_setting = "Start vLLM with `--max-model-len {}` or more."
    logprobs_setting = "Start vLLM with `--max-logprobs 10` or more, or set `logprobs = false` on the target."

    def describe(self) -> Served:
        return describe(self.client, self.config.model or self.job.pin.repo, required=bool(self.config.model))

    def loaded_files(self, source: Path) -> list[Path]:
        """Unless it is given a load format, vLLM prefers Mistral's consolidated files to the shards beside them."""
        given = re.search(r"--load[-_]format[ =](\w+)", " ".join(self.config.serve or ()))
        consolidated = sorted(source.glob("consolidated*.safetensors"))
        if not consolidated or (given and given[1] not in ("auto", "mistral")):
            return [source]
        return consolidated + [source / name for name in self.job.pin.files if not name.endswith(".safetensors")]

    def body(self, request: Request, salt: str) -> dict[str, Any]:
        # No `stop_token_ids`: they would hide a server that ignores the model's own end tokens.
        return {
            "model": self.served.model,
            "prompt": request.ids,
            "max_tokens": request.max_new_tokens,
            "temperature": 0,
            "logprobs": self.job.top_k if self.job.target.logprobs else None,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
            "add_special_tokens": False,
            # Left unset, these would come from the model's generation config.
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "cache_salt": salt,
        }

    def chat_fields(self) -> dict[str, Any]:
        return super().chat_fields() | {"return_token_ids": True}

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.served.model, "prompt": text, "add_special_tokens": True}

    def output(self, request: Request, reply: bytes) -> Output:
        choice = parse_reply(reply, _VllmCompletion).choices[0]
        # The server ignores a field that it does not know, so what was asked for must be looked for.
        if choice.token_ids is None:
            raise EngineFailure("malformed", "the reply has no `token_ids`, which need vLLM 0.10.2 or later")
        if choice.prompt_token_ids not in (None, request.ids):
            raise EngineFailure("prompt-tokens", "the server's `prompt_token_ids` are not the prompt that was sent")
        steps = choice.logprobs.top_logprobs if choice.logprobs else []
        output = output_of(choice.token_ids, [_candidates(step or {}) for step in steps], self.job.top_k)
        if choice.finish_reason in ("abort", "error"):
            raise EngineFailure("server-error", f"the server ended a request with the reason '{choice.finish_reason}'")
        return self.ended(request, output, choice.finish_reason)


def _candidates(step: dict[str, float | None]) -> Scored:
    candidates = []
    for key, logprob in step.items():
        if not (found := re.fullmatch(r"token_id:(-?\d{1,20})", key)):
            raise EngineFailure("malformed", f"the server lists a candidate as text, '{excerpt(key, 40)}', not by ID")
        candidates.append((int(found[1]), -math.inf if logprob == _MINUS_INFINITY else logprob))
    return candidates
