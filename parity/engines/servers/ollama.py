"""The `ollama` engine: Ollama's own /api/generate route, in raw mode so that no template is applied."""

import re
from dataclasses import replace
from typing import Any

import msgspec

from parity.engines.replies import parse_reply
from parity.engines.servers.gguf_type import precision_of
from parity.engines.servers.http import ServerClient
from parity.engines.servers.served import Served, choose_model
from parity.engines.servers.text_engine import TextServerEngine
from parity.engines.servers.vocabulary import ListedToken, TextReply, unfinished_end
from parity.errors import CannotRun

_WEIGHTS = re.compile(r"^FROM (.*sha256-[0-9a-f]{64})$", re.MULTILINE)
_OWN_RUNNER = re.compile(r"0\.([1-9]|[12]\d)\.")
"""The versions before 0.30, since when Ollama passes on llama-server's tokens without their IDs and bytes."""
# Left unset, these would come from the Modelfile or from Ollama's defaults, which include a repetition penalty.
_GREEDY = {"temperature": 0, "top_k": 1, "repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0, "stop": []}


class _OllamaModel(msgspec.Struct):
    name: str
    context_length: int | None = None


class _OllamaModelList(msgspec.Struct):
    models: list[_OllamaModel] | None = None


class _OllamaModelDetails(msgspec.Struct):
    modelfile: str = ""
    details: dict[str, Any] = {}
    model_info: dict[str, Any] | None = None


class _OllamaToken(msgspec.Struct):
    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_OllamaToken"] = []

    def listed(self) -> ListedToken:
        candidates = [each.listed() for each in self.top_logprobs]
        return ListedToken(self.token.encode(errors="replace"), self.logprob, candidates=candidates)


class _OllamaGeneration(msgspec.Struct):
    response: str
    done_reason: str | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    logprobs: list[_OllamaToken] | None = None


def describe(client: ServerClient, wanted: str | None, *, required: bool = False) -> Served:
    """Describe one of the server's models. The context is known only while that model is loaded."""
    if (listing := client.ask(_OllamaModelList, "/api/tags")) is None:
        return Served({})
    names = [each.name for each in listing.models or ()]
    if not names:
        raise CannotRun(f"Ollama at {client.connection.url} has no model. Add one with `ollama create` or `pull`.")
    name = choose_model(names, wanted, required=required)
    shown = client.ask(_OllamaModelDetails, "/api/show", body={"model": name}) or _OllamaModelDetails()
    info, file_type = shown.model_info or {}, shown.details.get("quantization_level")
    if info.get("general.file_type") == 0:
        file_type = "F32"  # Ollama calls this one "unknown".
    architecture, context = info.get("general.architecture"), _loaded_context(client, name)
    dtype, quantization = precision_of(file_type)
    weights = _WEIGHTS.search(shown.modelfile)
    runtime = {
        "version": client.peek("/api/version").get("version"),
        "model": name,
        "parameters": info.get("general.parameter_count"),
        "file_type": file_type,
        "pre_tokenizer": info.get("tokenizer.ggml.pre"),
    }
    return Served(
        runtime,
        [name, *(each for each in names if each != name)],
        weights[1] if weights else None,
        info.get(f"{architecture}.vocab_size"),
        model=name,
        context=context,
        dtype=dtype,
        quantization=quantization,
        hidden_size=info.get(f"{architecture}.embedding_length"),
    )


def _loaded_context(client: ServerClient, name: str) -> int | None:
    loaded = (client.ask(_OllamaModelList, "/api/ps") or _OllamaModelList()).models or ()
    return next((each.context_length for each in loaded if each.name == name), None)


class OllamaEngine(TextServerEngine):
    route = "/api/generate"
    kind = "ollama"
    context_setting = "Set `options = { num_ctx = {} }` on the target, or start Ollama with OLLAMA_CONTEXT_LENGTH={}."

    def start(self) -> None:
        super().start()
        self._wraps_llama_server = not _OWN_RUNNER.match(str(self.served.runtime.get("version")))
        if self._wraps_llama_server:
            self.vocabulary.learn_listing(lambda _, data: data.removesuffix(unfinished_end(data)))

    def describe(self) -> Served:
        served = describe(self.client, self.config.model or self.job.pin.repo, required=bool(self.config.model))
        if not served.model:
            return served
        # A request without a prompt loads the model, which settles its context.
        load = {"model": served.model, "stream": False, "options": self.config.options}
        replace(self.client, seconds=self.job.target.timeout).ask(object, self.route, body=load)
        context = _loaded_context(self.client, served.model)
        # Ollama chose the model by the target's name for it, which may lack the tag.
        names = [*served.names, *filter(None, [self.config.model])]
        return replace(served, runtime=served.runtime | {"context": context}, names=names, context=context)

    def record_weights(self, served: Served) -> None:
        """Ollama stores each file under its hash."""
        if served.source:
            self._evidence.loaded({f"{served.model}.gguf": served.source[-64:]})

    def text_body(self, text: str, max_new_tokens: int) -> dict[str, Any]:
        return {
            "model": self.served.model,
            "prompt": text,
            "raw": True,
            "stream": False,
            "think": False,
            # By default Ollama drops tokens from a prompt that does not fit, without a word.
            "truncate": False,
            "shift": False,
            # Only the log-probabilities show where one token ends and the next begins.
            "logprobs": True,
            "top_logprobs": self.job.top_k if self.job.target.logprobs else 1,
            "options": self.config.options | _GREEDY | {"num_predict": max_new_tokens},
        }

    def text_reply(self, reply: bytes) -> TextReply:
        generation = parse_reply(reply, _OllamaGeneration)
        tokens = [each.listed() for each in generation.logprobs or ()]
        counts = generation.prompt_eval_count, generation.eval_count
        return TextReply(generation.response, tokens, *counts, generation.done_reason, self._wraps_llama_server)
