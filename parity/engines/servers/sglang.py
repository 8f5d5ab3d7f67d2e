"""The `sglang` engine: SGLang's own /generate route."""

from typing import Any

import msgspec

from parity.engines.replies import excerpt, output_of, parse_reply
from parity.engines.servers.engine import ServerEngine, check_prompt_length
from parity.engines.servers.served import Served
from parity.errors import EngineFailure
from parity.schema.trace import Output, Request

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
    "disable_cuda_graph",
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


class SglangEngine(ServerEngine):
    route = "/generate"

    def describe(self) -> Served:
        server = self.ask(dict[str, Any], "/server_info", "/get_server_info") or {}
        model = self.ask(_SglangModelInfo, "/model_info", "/get_model_info") or _SglangModelInfo()
        runtime = {name: server.get(name) for name in _RECORDED}
        runtime |= {"model": model.model_path, "weight_version": model.weight_version}
        name = model.served_model_name or server.get("served_model_name")
        return Served(runtime, [str(name)] if name else [], model.model_path, device=server.get("device"))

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
        return output_of(generation.output_ids, logprobs, self.job.top_k)
