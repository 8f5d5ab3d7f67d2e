"""The `openai` engine: /v1/completions on any server that follows OpenAI's API."""

import re
from typing import Annotated, Any

import msgspec

from parity.engines.replies import parse_reply
from parity.engines.servers.client import ServerClient
from parity.engines.servers.served import Served, choose_model
from parity.engines.servers.text_engine import TextServerEngine, TextServerSettings
from parity.engines.servers.token_text import ListedToken, TextReply
from parity.errors import CannotRun, EngineFailure

_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
_ESCAPED_BYTE = re.compile(rb"\\x([0-9a-fA-F]{2})")


class _OpenAiModel(msgspec.Struct):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None
    context_length: int | None = None
    meta: dict[str, Any] | None = None


class _OpenAiModelList(msgspec.Struct):
    data: list[_OpenAiModel] | None = None


class _OpenAiToken(msgspec.Struct):
    token: str | None = None
    logprob: float | None = None
    data: list[_Byte] | None = msgspec.field(default=None, name="bytes")
    id: int | None = None
    top_logprobs: list["_OpenAiToken"] | None = None

    def listed(self) -> ListedToken:
        candidates = [each.listed() for each in self.top_logprobs or ()]
        data = bytes(self.data) if self.data else _bytes_of(self.token or "")
        return ListedToken(data, self.logprob, self.id, candidates)


class _OpenAiLogprobs(msgspec.Struct):
    """Servers use either `content`, as the chat route does, or the three lists of the original API."""

    content: list[_OpenAiToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None


class _OpenAiChoice(msgspec.Struct):
    text: str
    finish_reason: str | None = None
    logprobs: _OpenAiLogprobs | None = None
    token_ids: list[int] | None = None


class _OpenAiUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _OpenAiCompletion(msgspec.Struct):
    choices: Annotated[list[_OpenAiChoice], msgspec.Meta(min_length=1, max_length=1)]
    usage: _OpenAiUsage | None = None


class OpenAiSettings(TextServerSettings):
    top_logprobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The most log-probabilities that the server gives for a position, if that is fewer than the oracle has."""


def describe(client: ServerClient, wanted: str | None, *, required: bool = False) -> Served:
    models = (client.ask(_OpenAiModelList, "/v1/models") or _OpenAiModelList()).data
    if not models:
        return Served({"model": wanted}, model=wanted)
    name = choose_model([each.id for each in models], wanted, required=required)
    model = next(each for each in models if each.id == name)
    meta = model.meta or {}
    context = model.max_model_len or model.context_length or meta.get("n_ctx")
    return Served(
        {"model": name, "owner": model.owned_by, "context": context},
        [name, *(each.id for each in models if each.id != name)],
        vocab_size=meta.get("n_vocab"),
        model=name,
        context=context,
        hidden_size=meta.get("n_embd"),
    )


class OpenAiEngine(TextServerEngine):
    settings_type = OpenAiSettings
    config: OpenAiSettings
    route = "/v1/completions"
    logprobs_setting = "Set `top_logprobs` on the target to the most that the server allows."

    def describe(self) -> Served:
        served = describe(self.client, self.config.model or self.job.pin.repo, required=bool(self.config.model))
        if served.runtime.get("owner") == "library" and self.client.identify() == "ollama":
            raise CannotRun("Ollama's /v1/completions puts the prompt in a chat template. Use the engine `ollama`.")
        return served

    @property
    def _top_k(self) -> int:
        """Even a target without log-probabilities asks for one, since only then are the tokens listed."""
        return min(self.job.top_k, self.config.top_logprobs or self.job.top_k) if self.job.target.logprobs else 1

    def text_body(self, text: str, max_new_tokens: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
        request = {"prompt": text, "max_tokens": max_new_tokens, "logprobs": self._top_k, "stream": False}
        return ({"model": self.served.model} if self.served.model else {}) | self.config.options | greedy | request

    def text_reply(self, reply: bytes) -> TextReply:
        completion = parse_reply(reply, _OpenAiCompletion)
        choice, usage = completion.choices[0], completion.usage or _OpenAiUsage()
        logprobs = choice.logprobs or _OpenAiLogprobs()
        tokens = [each.listed() for each in logprobs.content or ()] or self._from_lists(logprobs)
        if choice.token_ids and len(tokens) in (0, len(choice.token_ids)):
            listed = zip(choice.token_ids, tokens or [ListedToken(b"")] * len(choice.token_ids), strict=True)
            tokens = [ListedToken(each.data, each.logprob, token, each.candidates) for token, each in listed]
        return TextReply(choice.text, tokens, usage.prompt_tokens, usage.completion_tokens, choice.finish_reason)

    def _from_lists(self, logprobs: _OpenAiLogprobs) -> list[ListedToken]:
        texts = logprobs.tokens or []
        values, tops = logprobs.token_logprobs or [None] * len(texts), logprobs.top_logprobs or [None] * len(texts)
        if not len(texts) == len(values) == len(tops):
            raise EngineFailure("malformed", "the reply's lists under `logprobs` differ in length")
        listed = []
        for text, value, top in zip(texts, values, tops, strict=True):
            candidates = [ListedToken(_bytes_of(key), each) for key, each in (top or {}).items()]
            if len(candidates) < self._top_k and any(not key or "\ufffd" in key for key in top or ()):
                # Candidates with the same text have replaced each other, so only the best keeps its rank for certain.
                candidates = []
            listed.append(ListedToken(_bytes_of(text), value, candidates=candidates))
        return listed


def _bytes_of(text: str) -> bytes:
    r"""Return a listed token's bytes. OpenAI writes one that is not valid UTF-8 as in "bytes:\xe4\xbd"."""
    data = text.encode(errors="replace")
    if not (data.startswith(b"bytes:") and _ESCAPED_BYTE.search(data)):
        return data
    return _ESCAPED_BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), data.removeprefix(b"bytes:"))
