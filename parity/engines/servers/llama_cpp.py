"""The `llama-cpp` engine: llama-server's own /completion route."""

from collections.abc import Iterable
from pathlib import PurePath
from typing import Any
from urllib.parse import urlencode

import msgspec

from parity.engines.replies import Scored, output_of, parse_reply
from parity.engines.servers.engine import ServerEngine, check_prompt_length
from parity.engines.servers.gguf_type import file_type_of, precision_of
from parity.engines.servers.http import ServerClient
from parity.engines.servers.served import Served, choose_model, pinned_config
from parity.errors import EngineFailure
from parity.store.records.golden import Expected
from parity.store.records.judgement import Problem
from parity.store.records.trace import Output, Request

# A probability that underflows to zero arrives as the lowest float, which says nothing of its real logarithm.
_UNDERFLOW = -1e38
# The server runs a chat parser even over a plain completion, and its default one answers HTTP 500 to text that is not
# valid UTF-8, as when a prompt ends inside a character. This one matches without reading anything.
_NO_PARSING = '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'
_SHOWN = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty", "seed")


class _LlamaProps(msgspec.Struct):
    build_info: str | None = None
    model_path: str | None = None
    total_slots: int | None = None
    default_generation_settings: dict[str, Any] = {}
    role: str | None = None
    modalities: dict[str, bool] = {}


class _LlamaModel(msgspec.Struct):
    id: str
    aliases: list[str] = []
    meta: dict[str, Any] | None = None


class _LlamaModelList(msgspec.Struct):
    data: list[_LlamaModel] = []


class _LlamaPrompt(msgspec.Struct):
    prompt: str


class _LlamaCandidate(msgspec.Struct):
    id: int
    logprob: float | None


class _LlamaStep(msgspec.Struct):
    id: int
    top_logprobs: list[_LlamaCandidate] = []


class _LlamaCompletion(msgspec.Struct):
    tokens: list[int]
    completion_probabilities: list[_LlamaStep] = []
    tokens_evaluated: int | None = None
    stop_type: str | None = None
    timings: dict[str, Any] = {}


def describe(client: ServerClient, wanted: str | None, *, required: bool = False) -> Served:
    props, name = client.ask(_LlamaProps, "/props") or _LlamaProps(), None
    models = (client.ask(_LlamaModelList, "/v1/models") or _LlamaModelList()).data
    names = list(dict.fromkeys(name for model in models for name in (model.id, *model.aliases)))
    if props.role == "router" and names:
        # A router starts a server for each model, and shows that one's settings once it is asked about it.
        name = choose_model(names if wanted in names else [model.id for model in models], wanted, required=required)
        props = client.ask(_LlamaProps, f"/props?{urlencode({'model': name})}") or props
        listed = (client.ask(_LlamaModelList, "/v1/models") or _LlamaModelList()).data
        models = [model for model in listed if name in (model.id, *model.aliases)]
    meta = (models[0].meta if len(models) == 1 else None) or {}
    source = None if props.role == "router" else props.model_path
    context = props.default_generation_settings.get("n_ctx")
    settings = props.default_generation_settings.get("params")
    settings = settings if isinstance(settings, dict) else {}
    dtype, quantization = precision_of(source and file_type_of(source, is_local=client.connection.is_local))
    runtime = {
        "version": props.build_info,
        "model": source and PurePath(source).name,
        "parameters": meta.get("n_params"),
        "slots": props.total_slots,
        "context": context,
    }
    return Served(
        runtime,
        names,
        source,
        meta.get("n_vocab"),
        model=name,
        context=context or None,
        dtype=dtype,
        quantization=quantization,
        hidden_size=meta.get("n_embd"),
        sampler={name: round(value, 6) for name in _SHOWN if isinstance(value := settings.get(name), int | float)},
        takes_images=props.modalities.get("vision"),
    )


class LlamaCppEngine(ServerEngine):
    route = "/completion"
    kind = "llama-cpp"
    context_setting = "Start llama-server with `-c {}` or more for each slot, since its slots (-np) share the context."
    _adds_special = True

    def describe(self) -> Served:
        return describe(self.client, self.config.model or self.job.pin.repo, required=bool(self.config.model))

    def body(self, request: Request, salt: str) -> dict[str, Any]:
        # `ignore_eos` is never sent: it bans the end token, and so changes the argmax.
        return self.chat_fields() | {
            "prompt": request.ids,
            "n_predict": request.max_new_tokens,
            "temperature": 0,
            "samplers": ["top_k"],
            "top_k": 1,
            "n_probs": self.job.top_k if self.job.target.logprobs else 0,
            "post_sampling_probs": False,
            "return_tokens": True,
            "cache_prompt": request.shares_prefix,
            "chat_parser": _NO_PARSING,
        }

    def check_prompts(self, prompts: dict[int, Expected]) -> list[Problem]:
        # llama.cpp starts every text of Gemma 4 with a token that its instruction models leave to the chat template.
        config = pinned_config(self.job)
        if str(config.get("model_type")).startswith("gemma4"):
            starts = [each.prompt_ids[0] for each in prompts.values() if each.tokenized]
            self._adds_special = config.get("bos_token_id") in starts
        return super().check_prompts(prompts)

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return self.chat_fields() | {"content": text, "add_special": self._adds_special, "parse_special": True}

    def output(self, request: Request, reply: bytes) -> Output:
        completion = parse_reply(reply, _LlamaCompletion)
        check_prompt_length(request, completion.tokens_evaluated)
        if completion.timings.get("draft_n"):
            self.record_drafting()
        logprobs: list[Scored] = [[] for _ in completion.tokens]
        steps = completion.completion_probabilities
        for step, position in zip(steps, align(completion.tokens, [step.id for step in steps]), strict=True):
            if position is not None:
                listed = ((each.id, each.logprob) for each in step.top_logprobs)
                logprobs[position] = [(token, value) for token, value in listed if not _underflowed(value)]
        output = output_of(completion.tokens, logprobs, self.job.top_k)
        return self.ended(request, output, "length" if completion.stop_type == "limit" else completion.stop_type)

    def shown_prompt(self, request: dict[str, Any]) -> list[int] | None:
        rendered = self.client.ask(_LlamaPrompt, "/apply-template", body=self.chat_fields() | request)
        body = rendered and self.tokenize_body(rendered.prompt) | {"add_special": True}
        tokenized = body and self.client.ask(_LlamaCompletion, "/tokenize", body=body)
        return tokenized.tokens if tokenized else None


def _underflowed(logprob: float | None) -> bool:
    return logprob is not None and float("-inf") < logprob < _UNDERFLOW


def align(tokens: list[int], listed: list[int]) -> list[int | None]:
    """Where in `tokens` each listed ID stands, or None where a repeated ID leaves that open.

    The server lists no probabilities for a token that ends inside a UTF-8 character.
    """

    def first_fit(positions: Iterable[int], wanted: Iterable[int]) -> list[int | None]:
        remaining = iter(positions)
        return [next((at for at in remaining if tokens[at] == token), None) for token in wanted]

    earliest = first_fit(range(len(tokens)), listed)
    if None in earliest:
        raise EngineFailure("malformed", "the server lists probabilities for tokens that it did not generate")
    latest = first_fit(reversed(range(len(tokens))), reversed(listed))[::-1]
    return [early if early == late else None for early, late in zip(earliest, latest, strict=True)]
