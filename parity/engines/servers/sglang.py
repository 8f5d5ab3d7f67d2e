"""The `sglang` engine: SGLang's own /generate route."""

from pathlib import Path
from typing import Any

import msgspec

from parity.engines.registry import standard_dtype
from parity.engines.replies import excerpt, output_of, parse_reply
from parity.engines.servers.engine import ServerEngine, check_prompt_length
from parity.engines.servers.http import ServerClient
from parity.engines.servers.served import Served, hidden_size_of, pinned_config, read_config
from parity.errors import EngineFailure
from parity.store.records.trace import Output, Request

# Only settings that bear on numerics: the server lists its API key too, and figures that change as it runs.
_RECORDED = (
    "version",
    "dtype",
    "kv_cache_dtype",
    "quantization",
    "revision",
    "attention_backend",
    "sampling_backend",
    "tp_size",
    "page_size",
    "chunked_prefill_size",
    "disable_radix_cache",
    "cuda_graph_config",
    "enable_deterministic_inference",
    "speculative_algorithm",
)

_Entry = tuple[float | None, int, Any]
"""A log-probability, its token's ID, and its text or null."""


class _SglangModelInfo(msgspec.Struct):
    model_path: str | None = None
    served_model_name: str | None = None
    weight_version: str | None = None


class _SglangMetaInfo(msgspec.Struct):
    prompt_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None
    output_top_logprobs: list[list[_Entry] | None] | None = None


class _SglangGeneration(msgspec.Struct):
    output_ids: list[int] | None = None
    meta_info: _SglangMetaInfo = msgspec.field(default_factory=_SglangMetaInfo)


def describe(
    client: ServerClient, wanted: str | None = None, *, required: bool = False, pinned: dict[str, Any] | None = None
) -> Served:
    """Describe the server, which holds one model. `pinned` is the config to go by where its own cannot be read."""
    server = client.ask(dict[str, Any], "/server_info", "/get_server_info") or {}
    model = client.ask(_SglangModelInfo, "/model_info", "/get_model_info") or _SglangModelInfo()
    folder = Path(model.model_path or "")
    own = read_config(folder / "config.json") if client.connection.is_local and folder.is_absolute() else {}
    dtype, context = _dtype_in_force(server.get("dtype"), own or pinned or {}), _context(server)
    runtime = {name: server.get(name) for name in _RECORDED}
    runtime |= {"model": model.model_path, "weight_version": model.weight_version, "context": context}
    runtime["dtype"] = dtype or server.get("dtype")
    if runtime["kv_cache_dtype"] == "auto":
        runtime["kv_cache_dtype"] = runtime["dtype"]
    if runtime["cuda_graph_config"] is None:
        runtime["disable_cuda_graph"] = server.get("disable_cuda_graph")
    name = model.served_model_name or server.get("served_model_name")
    quantization = server.get("quantization") or (own.get("quantization_config") or {}).get("quant_method")
    return Served(
        runtime,
        [str(name)] if name else [],
        model.model_path,
        device=server.get("device"),
        context=context,
        dtype=None if quantization else dtype,
        quantization=quantization,
        hidden_size=hidden_size_of(own),
    )


def _dtype_in_force(setting: object, config: dict[str, Any]) -> str | None:
    """Return what the server's `dtype` comes to. "auto" is the checkpoint's, but never float32."""
    if setting != "auto":
        return standard_dtype(setting) if isinstance(setting, str) else None
    if not config:
        return None
    stored = standard_dtype(str(config.get("dtype") or config.get("torch_dtype") or "float32"))
    if stored != "float32":
        return stored
    return "bfloat16" if str(config.get("model_type")).startswith("gemma") else "float16"


def _context(server: dict[str, Any]) -> int | None:
    """Return the context. `context_length` is usually null, but the longest prompt allowed follows from it."""
    longest, given = server.get("max_req_input_len"), server.get("context_length")
    sizes = [longest + 6 if isinstance(longest, int) else None, given if isinstance(given, int) else None]
    return min(filter(None, sizes), default=None)


class SglangEngine(ServerEngine):
    route = "/generate"
    kind = "sglang"
    reserved_tokens = 2
    context_setting = "Start SGLang with `--context-length {}` or more."

    def describe(self) -> Served:
        return describe(self.client, pinned=pinned_config(self.job))

    def body(self, request: Request, salt: str) -> dict[str, Any]:
        neutral = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
        return {
            "input_ids": request.ids,
            "sampling_params": {"temperature": 0, "max_new_tokens": request.max_new_tokens, **neutral},
            "return_logprob": self.job.target.logprobs,
            "top_logprobs_num": self.job.top_k if self.job.target.logprobs else 0,
            # Part of the prefix cache's key. Unlike /flush_cache, it leaves the server's other clients alone.
            "extra_key": salt,
        }

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"prompt": text, "add_special_tokens": True}

    def output(self, request: Request, reply: bytes) -> Output:
        generation = parse_reply(reply, _SglangGeneration)
        meta = generation.meta_info
        if meta.finish_reason and meta.finish_reason.get("type") == "abort":
            why = excerpt(str(meta.finish_reason.get("message")), 300)
            raise EngineFailure("server-error", f"the server aborted a request: {why}")
        if generation.output_ids is None:
            raise EngineFailure("malformed", f"the reply has no `output_ids`: '{excerpt(reply)}'")
        check_prompt_length(request, meta.prompt_tokens)
        logprobs = [[(token, logprob) for logprob, token, _ in step or ()] for step in meta.output_top_logprobs or ()]
        output = output_of(generation.output_ids, logprobs, self.job.top_k)
        return self.ended(request, output, (meta.finish_reason or {}).get("type"))
