"""The `openai` engine: /v1/completions on any server that follows OpenAI's API."""

import re
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from parity.engines.base import SetupMistake
from parity.engines.replies import parse_reply, size_limit
from parity.engines.servers.engine import ABOUT_LOGPROBS
from parity.engines.servers.http import ServerClient
from parity.engines.servers.served import Served, choose_model
from parity.engines.servers.text_engine import TextServerEngine, TextServerSettings
from parity.engines.servers.vocabulary import ListedToken, TextReply
from parity.errors import CannotRun, EngineFailure
from parity.store.host.console import note
from parity.store.records.codec import TokenId
from parity.store.records.trace import Output, Request

_Byte = Annotated[int, msgspec.Meta(ge=0, le=255)]
_ESCAPED_BYTE = re.compile(rb"\\x([0-9a-fA-F]{2})")
_TOKEN_BY_ID = re.compile(r"token_id:(\d{1,9})")
_USUAL_CAP = 5
"""OpenAI's completions route lists no more candidates than this, and many hosts follow it."""
_MLX, _TENSORRT = "mlx_lm", "tensorrt_llm"


class _OpenAiModel(msgspec.Struct):
    id: str
    created: Any = None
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
    id: TokenId | None = None
    top_logprobs: list["_OpenAiToken"] | None = None

    def listed(self) -> ListedToken:
        candidates = [each.listed() for each in self.top_logprobs or ()]
        data = bytes(self.data) if self.data else _bytes_of(self.token or "")
        by_id = _TOKEN_BY_ID.fullmatch(self.token or "")
        return ListedToken(data, self.logprob, int(by_id[1]) if by_id else self.id, candidates)


class OpenAiLogprobs(msgspec.Struct):
    """Servers use either `content`, as the chat route does, or the three lists of the original API."""

    content: list[_OpenAiToken] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def listed(self, asked: int, *, texts_clash: bool = False) -> list[ListedToken]:
        """Return the tokens, for which `asked` candidates each were asked for."""
        if self.content:
            return [each.listed() for each in self.content]
        texts = self.tokens or []
        values, tops = self.token_logprobs or [None] * len(texts), self.top_logprobs or [None] * len(texts)
        if not len(texts) == len(values) == len(tops):
            raise EngineFailure("malformed", "the reply's lists under `logprobs` differ in length")
        listed = []
        for text, value, top in zip(texts, values, tops, strict=True):
            candidates = [_OpenAiToken(key, each).listed() for key, each in (top or {}).items()]
            if len(candidates) < asked and (texts_clash or any(not key or "\ufffd" in key for key in top or ())):
                # Candidates with the same text have replaced each other, so only the best keeps its rank for certain.
                candidates = []
            listed.append(replace(_OpenAiToken(text, value).listed(), candidates=candidates))
        return listed


class _OpenAiChoice(msgspec.Struct):
    text: str
    finish_reason: str | None = None
    logprobs: OpenAiLogprobs | None = None
    token_ids: list[int] | None = None


class OpenAiUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: dict[str, Any] | None = None
    completion_tokens_details: dict[str, Any] | None = None


class _OpenAiCompletion(msgspec.Struct):
    choices: Annotated[list[_OpenAiChoice], msgspec.Meta(min_length=1, max_length=1)]
    usage: OpenAiUsage | None = None


class OpenAiSettings(TextServerSettings):
    top_logprobs: Annotated[int, msgspec.Meta(ge=1)] | None = None
    """The most log-probabilities that the server gives for a position, if that is fewer than the oracle has."""


def describe(client: ServerClient, wanted: str | None, *, required: bool = False) -> Served:
    models = (client.ask(_OpenAiModelList, "/v1/models", "/models") or _OpenAiModelList()).data
    # mlx_lm.server lists whatever it could load, even below that route, and calls the one that it has loaded this.
    is_ownerless = models is not None and all(each.created and not each.owned_by for each in models)
    if is_ownerless and client.peek("/v1/models/no/such").get("object") == "list":
        models = [_OpenAiModel(name, owned_by=_MLX) for name in ("default_model", *(each.id for each in models or ()))]
        wanted = wanted if required else "default_model"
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
        if not self.client.peek("/v1/models") and self.client.peek("/models"):
            self.route, self.openai_base = "/completions", ""  # a host's base URL need not end in /v1
        return served

    def start(self) -> None:
        super().start()
        self._owner = self.served.runtime.get("owner")
        # Even a target without log-probabilities asks for one, since only then are the tokens listed.
        self._top_k = min(self.job.top_k, self.config.top_logprobs or self.job.top_k) if self.job.target.logprobs else 1
        if self._owner == _TENSORRT:
            self.vocabulary.learn_listing(lambda token, _: self.vocabulary.decoded_alone(token))

    def shows_tokens(self) -> bool:
        """Return whether the server has a route for completions that lists their tokens."""
        self._top_k, asked = 1, self._top_k
        [reply] = self._post(self.route, [self.text_body("One, two, three,", 4)], size_limit([], 0))
        self._top_k = asked
        if reply.no_such_route or (reply.refused and ABOUT_LOGPROBS.search(reply.error_message())):
            return False
        with suppress(EngineFailure):  # the run will report what is wrong with such a reply
            completion = self.text_reply(reply.body)
            return bool(completion.tokens or not completion.text.strip("\ufffd"))
        return True

    def decode(self, requests: list[Request]) -> list[Output]:
        try:
            return super().decode(requests)
        except SetupMistake as mistake:
            if self.config.top_logprobs or self._top_k <= _USUAL_CAP or self.logprobs_setting not in str(mistake):
                raise
        note(f"warning: the server refuses {self._top_k} log-probabilities, so it is asked for {_USUAL_CAP}.")
        self._top_k = _USUAL_CAP
        return super().decode(requests)

    def text_body(self, text: str, max_new_tokens: int) -> dict[str, Any]:
        greedy = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
        request = {"prompt": text, "max_tokens": max_new_tokens, "logprobs": self._top_k, "stream": False}
        if self._owner == _MLX:
            request |= {"logprobs": True, "top_logprobs": self._top_k}
        if self._owner == _TENSORRT:
            request["detokenize"] = False  # it then gives the IDs
        return ({"model": self.served.model} if self.served.model else {}) | self.config.options | greedy | request

    def text_reply(self, reply: bytes) -> TextReply:
        completion = parse_reply(reply, _OpenAiCompletion)
        choice, usage = completion.choices[0], completion.usage or OpenAiUsage()
        logprobs = choice.logprobs or OpenAiLogprobs()
        tokens = logprobs.listed(self._top_k, texts_clash=self._owner == _TENSORRT)
        if self._owner == _MLX and tokens:
            tokens = [self._best_of(each) for each in tokens]
            if tokens[0].data.startswith(b" ") and not choice.text.startswith(" "):
                choice.text = f" {choice.text}"  # it drops the space before its text
        if choice.token_ids and len(tokens) in (0, len(choice.token_ids)):
            listed = zip(choice.token_ids, tokens or [ListedToken(b"")] * len(choice.token_ids), strict=True)
            tokens = [ListedToken(each.data, each.logprob, token, each.candidates) for token, each in listed]
        return TextReply(choice.text, tokens, usage.prompt_tokens, usage.completion_tokens, choice.finish_reason)

    def _best_of(self, listed: ListedToken) -> ListedToken:
        """mlx_lm.server lists any candidate as its choice. The best is given no ID, so that the text must show it."""
        best = min(listed.candidates or [listed], key=lambda each: (-(each.logprob or 0), each.id or 0))
        data = None if best.id is None else self.vocabulary.bytes_of(best.id)
        return replace(best, data=data or b"", id=None, candidates=listed.candidates)


def _bytes_of(text: str) -> bytes:
    r"""Return a listed token's bytes. OpenAI writes one that is not valid UTF-8 as in "bytes:\xe4\xbd"."""
    data = text.encode(errors="replace")
    if not (data.startswith(b"bytes:") and _ESCAPED_BYTE.search(data)):
        return data
    return _ESCAPED_BYTE.sub(lambda found: bytes.fromhex(found[1].decode()), data.removeprefix(b"bytes:"))
