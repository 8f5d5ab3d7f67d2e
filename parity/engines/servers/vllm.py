"""The `vllm` engine: /v1/completions with vLLM's extensions for token IDs."""

import math
import re
from typing import Annotated, Any

import msgspec

from parity.engines.replies import Scored, excerpt, output_of, parse_reply
from parity.engines.servers.engine import ServerEngine
from parity.engines.servers.served import Served
from parity.errors import BadInput, EngineFailure
from parity.schema.trace import Output, Request

_MINUS_INFINITY = -9999.0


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


class _VllmCompletion(msgspec.Struct):
    choices: Annotated[list[_VllmChoice], msgspec.Meta(min_length=1, max_length=1)]


class VllmEngine(ServerEngine):
    route = "/v1/completions"
    _name: str | None = None

    def describe(self) -> Served:
        models = (self.ask(_VllmModelList, "/v1/models") or _VllmModelList([])).data
        version = (self.ask(_VllmVersion, "/version") or _VllmVersion()).version
        model = self._choose(models)
        self._name = model.id if model else self.config.model or self.job.pin.repo
        source = (model.root or model.id) if model else None
        runtime = {"version": version, "model": source, "context": model and model.max_model_len}
        return Served(runtime, [each.id for each in models], source)

    def _choose(self, models: list[_VllmModel]) -> _VllmModel | None:
        """Return the target's model from the server's list, which has an entry for each alias and adapter."""
        wanted = self.config.model or self.job.pin.repo
        named = [each for each in models if each.id == wanted] or [
            each for each in models if wanted and each.root == wanted
        ]
        if not named and not self.config.model and len({each.root or each.id for each in models}) > 1:
            raise BadInput(
                f"the server holds {', '.join(each.id for each in models)}. Name one in the target's `model`."
            )
        return next(iter(named or models), None)

    def body(self, request: Request, salt: str) -> dict[str, Any]:
        # No `stop_token_ids`: they would hide a server that ignores the model's own end tokens.
        return {
            "model": self._name,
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

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self._name, "prompt": text, "add_special_tokens": True}

    def output(self, request: Request, reply: bytes) -> Output:
        choice = parse_reply(reply, _VllmCompletion).choices[0]
        # The server ignores a field that it does not know, so what was asked for must be looked for.
        if choice.token_ids is None:
            raise EngineFailure("malformed", "the reply has no `token_ids`, which need vLLM 0.10.2 or later")
        if choice.prompt_token_ids not in (None, request.ids):
            raise EngineFailure("prompt-tokens", "the server's `prompt_token_ids` are not the prompt that was sent")
        steps = choice.logprobs.top_logprobs if choice.logprobs else []
        return output_of(choice.token_ids, [_candidates(step or {}) for step in steps], self.job.top_k)


def _candidates(step: dict[str, float | None]) -> Scored:
    candidates = []
    for key, logprob in step.items():
        if not (found := re.fullmatch(r"token_id:(-?\d{1,20})", key)):
            raise EngineFailure("malformed", f"the server lists a candidate as text, '{excerpt(key, 40)}', not by ID")
        candidates.append((int(found[1]), -math.inf if logprob == _MINUS_INFINITY else logprob))
    return candidates
