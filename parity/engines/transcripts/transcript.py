"""A transcript, and how one is read from a request and its response."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Annotated, Any

import msgspec

from parity.engines.servers.openai import OpenAiLogprobs, OpenAiUsage
from parity.engines.servers.vocabulary import ListedToken
from parity.store.records.codec import TokenId
from parity.store.records.sampler import Sampler

Body = dict[str, Any]

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
    **dict.fromkeys(("best_of", "typical_p", "num_beams"), (1,)),
    "top_n_sigma": (-1,),
    **dict.fromkeys(("logit_bias", "ignore_eos", "min_tokens", "min_new_tokens", "echo", "suffix"), ()),
    **dict.fromkeys(("grammar", "json_schema", "structured_outputs", "regex", "ebnf", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "allowed_token_ids"), ()),
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "samplers"), ()),
    **dict.fromkeys(("use_beam_search", "bad_words", "no_repeat_ngram_size", "truncate_prompt_tokens"), ()),
    **dict.fromkeys(("stop_token_ids", "logits_processors", "custom_logit_processor", "lora", "lora_path"), ()),
    **dict.fromkeys(("top_a", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "mm_processor_kwargs"), ()),
    **dict.fromkeys(("suppress_tokens", "bad_words_ids", "sequence_bias"), ()),
}
"""Fields that change a reply in ways that are not modelled, each with the values besides false ones that do not."""


class _ChatMessage(msgspec.Struct):
    role: str
    content: str | list[dict[str, Any]] | None = None


class _KnownFields(msgspec.Struct):
    """The fields of a request that are read, besides those of the sampler."""

    messages: Annotated[list[_ChatMessage], msgspec.Meta(min_length=1)] | None = None
    prompt: str | list[str | TokenId | list[TokenId]] | None = None
    stop: str | list[str] | None = None
    n: Annotated[int, msgspec.Meta(ge=1)] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | int | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None


class _AssistantMessage(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _ReplyChoice(msgspec.Struct):
    index: Annotated[int, msgspec.Meta(ge=0)] | None = None
    text: str | None = None
    message: _AssistantMessage | None = None
    delta: _AssistantMessage | None = None
    finish_reason: str | None = None
    logprobs: OpenAiLogprobs | None = None
    token_ids: list[TokenId] | None = None
    prompt_token_ids: list[TokenId] | None = None

    @property
    def said(self) -> _AssistantMessage:
        return self.delta or self.message or _AssistantMessage(self.text)


class _ReplyBody(msgspec.Struct):
    """A whole response, or one chunk of a stream."""

    choices: list[_ReplyChoice] | None = None
    usage: OpenAiUsage | None = None
    created: float | None = None
    prompt_token_ids: list[TokenId] | None = None
    timings: dict[str, Any] | None = None
    error: Any = None
    object: str | None = None


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """One request with one reply. Whatever the engine did not show is None or empty."""

    where: str
    request: Body
    """It has either `messages`, or one `prompt` as text or IDs."""
    text: str = ""
    reasoning: str = ""
    calls_tools: bool = False
    pieces: list[str] = field(default_factory=list)
    """The text of each chunk of a stream."""
    listed: list[ListedToken] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    prompt_ids: list[int] | None = None
    prompt_count: int | None = None
    count: int | None = None
    finish_reason: str | None = None
    created: float | None = None
    cached: int | None = None
    drafted: int | None = None
    seed: int | None = None
    left_out: str | None = None
    """Why it cannot be judged."""

    @cached_property
    def sampler(self) -> Sampler:
        return sampler_of(self.request)

    @property
    def stops(self) -> tuple[str, ...]:
        stop = self.request.get("stop") or ()
        return (stop,) if isinstance(stop, str) else tuple(filter(None, stop))

    @property
    def most_tokens(self) -> int | None:
        return self.request.get("max_completion_tokens") or self.request.get("max_tokens")


def sampler_of(request: Body) -> Sampler:
    named = {"repetition_penalty": request.get("repeat_penalty")}  # llama.cpp's name
    named |= {name: request[name] for name in Sampler.__struct_fields__ if request.get(name) is not None}
    return msgspec.convert(named, Sampler, strict=False)


def transcripts_of(request: Any, response: Any, where: str) -> list[Transcript]:
    """Return a transcript for each choice of a response, which is a body, a list of chunks or a stream's raw text.

    Raise ValueError, msgspec.ValidationError or EngineFailure if either is malformed.
    """
    request = msgspec.convert(json.loads(request) if isinstance(request, str) else request, Body)
    request = request | msgspec.convert(request.get("extra_body") or {}, Body)  # as the OpenAI client does
    request = _without_nulls(request)
    chunks = [msgspec.convert(each, _ReplyBody) for each in chunks_of(response)]
    if any(each.error or each.object == "error" for each in chunks):
        return [Transcript(where=where, request=request, left_out="the server answered with an error")]
    known = msgspec.convert(request, _KnownFields)
    sampler_of(request)
    if not (known.messages or known.prompt):
        raise ValueError("the request has neither `messages` nor a `prompt`")
    if known.messages:
        request["messages"] = [_without_nulls(each) for each in request["messages"]]
    by_index = defaultdict(list)
    for chunk in chunks:
        for place, choice in enumerate(chunk.choices or ()):
            by_index[place if choice.index is None else choice.index].append(choice)
    if not by_index:
        raise ValueError("the response has no `choices`")
    shared = _shared_facts(chunks, is_alone=len(by_index) == 1)
    asked = known.top_logprobs or int(known.logprobs or 0)
    transcripts = []
    for index, parts in by_index.items():
        facts = shared | _facts_of_choice(parts, asked)
        prompt_number, choice_number = divmod(index, known.n or 1)
        transcript = Transcript(
            where=where,
            request=_with_one_prompt(request, prompt_number),
            seed=None if known.seed is None or known.seed == -1 else known.seed + choice_number,
            left_out=_why_left_out(request, facts["text"]),
            **facts,
        )
        transcripts.append(transcript)
    return transcripts


def _without_nulls(fields: Body) -> Body:
    """A client's `model_dump()` writes "tool_calls": null, which servers drop and a template takes for a call."""
    return {name: value for name, value in fields.items() if value is not None or name == "content"}


def _valid(text: str) -> str:
    """JSON can hold half of a character, which a program in JavaScript leaves where it cuts a text."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _why_left_out(request: Body, text: str) -> str | None:
    for name, neutral in _NEUTRAL.items():
        if request.get(name) and request[name] not in neutral:
            return f"the request sets `{name}`"
    if request.get("messages") and (last := request["messages"][-1])["role"] == "assistant":
        # vLLM begins a new turn unless it is told otherwise. llama-server goes on, and repeats the message.
        is_told = request.get("continue_final_message") or "add_generation_prompt" in request
        if not is_told or not isinstance(last.get("content"), str) or text.startswith(last["content"]):
            return "the request ends with the assistant's message, which servers treat in different ways"
    return None


def chunks_of(response: Any) -> list[Any]:
    if isinstance(response, list):
        return [chunk for each in response for chunk in chunks_of(each)]
    if not isinstance(response, str):
        return [response]
    if response.lstrip().startswith("{"):
        return [json.loads(response)]
    events = (line.removeprefix("data:").strip() for line in response.split("\n") if line.startswith("data:"))
    return [json.loads(event) for event in events if event != "[DONE]"]


def _shared_facts(chunks: list[_ReplyBody], *, is_alone: bool) -> dict[str, Any]:
    """With several choices, the counts of tokens are sums that say nothing of one."""
    usage = next((each.usage for each in reversed(chunks) if each.usage), OpenAiUsage())
    timings = next((each.timings for each in reversed(chunks) if each.timings), {})
    created = next((each.created for each in chunks if each.created), None)
    details = usage.completion_tokens_details or {}
    facts = {
        "cached": (usage.prompt_tokens_details or {}).get("cached_tokens", timings.get("cache_n")),
        "drafted": timings.get("draft_n", details.get("accepted_prediction_tokens")),
    }
    facts = msgspec.convert(facts, dict[str, int | None]) | {"created": created}
    if is_alone:
        facts |= {"prompt_count": usage.prompt_tokens or None, "count": usage.completion_tokens or None}
    return facts | {"prompt_ids": chunks[0].prompt_token_ids}


def _facts_of_choice(parts: list[_ReplyChoice], asked: int) -> dict[str, Any]:
    said = [part.said for part in parts]
    if not any(part.message or part.delta or part.text is not None for part in parts):
        raise ValueError("a choice has no `message`, `delta` or `text`")
    if sum(1 for part in parts if part.message and not part.delta) > 1:
        raise ValueError("several whole replies have the same `index`")
    pieces = [each.content for each in said if each.content is not None]
    facts = {
        "text": _valid("".join(pieces)),
        "reasoning": _valid("".join(each.reasoning_content or each.reasoning or "" for each in said)),
        "calls_tools": any(each.tool_calls for each in said),
        "pieces": list(map(_valid, pieces)) if len(parts) > 1 else [],
        "listed": _listed_without_gap(parts, asked),
        "ids": [token for part in parts for token in part.token_ids or ()],
        "finish_reason": next((part.finish_reason for part in parts if part.finish_reason), None),
    }
    return facts | ({"prompt_ids": parts[0].prompt_token_ids} if parts[0].prompt_token_ids else {})


def _listed_without_gap(parts: list[_ReplyChoice], asked: int) -> list[ListedToken]:
    """A stream may leave tokens out of its list, as llama-server does with drafted ones. It is read up to the first."""
    lists = [part.logprobs.listed(asked) if part.logprobs else [] for part in parts]
    shown = [len((part.said.content or "").replace("\ufffd", "").encode(errors="replace")) for part in parts]
    spare = list(accumulate(sum(len(each.data) for each in own) - size for own, size in zip(lists, shown, strict=True)))
    if len(parts) > 1 and spare[-1] < 0:
        lists = lists[: next(at for at, size in enumerate(spare) if size < 0)]
    return [token for own in lists for token in own]


def _with_one_prompt(request: Body, number: int) -> Body:
    prompts = request.get("prompt")
    if request.get("messages") or not isinstance(prompts, list) or all(isinstance(each, int) for each in prompts):
        return request
    if number >= len(prompts) or isinstance(prompts[number], int):
        raise ValueError(f"the response answers prompt {number}, which the request does not have")
    return request | {"prompt": prompts[number]}
