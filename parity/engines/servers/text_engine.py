"""The base class of servers that take a prompt as text, and list the tokens of their answer as text."""

import sys
from abc import abstractmethod
from dataclasses import replace
from typing import Any

from parity.engines.base import SetupMistake
from parity.engines.replies import output_of
from parity.engines.servers.engine import ServerEngine, ServerSettings
from parity.engines.servers.vocabulary import LONGEST_UNFINISHED, TextReply, Vocabulary, read_tokens
from parity.errors import EngineFailure
from parity.store.records.golden import Expected
from parity.store.records.judgement import Problem
from parity.store.records.trace import Output, Request


class TextServerSettings(ServerSettings):
    options: dict[str, Any] = {}
    """Further fields for each request."""


class TextServerEngine(ServerEngine):
    settings_type = TextServerSettings
    config: TextServerSettings

    @abstractmethod
    def text_body(self, text: str, max_new_tokens: int) -> dict[str, Any]:
        """Return the JSON to post to `route`."""

    @abstractmethod
    def text_reply(self, reply: bytes) -> TextReply: ...

    def start(self) -> None:
        super().start()
        self.vocabulary = Vocabulary.of(self.job)

    def chat_fields(self) -> dict[str, Any]:
        return super().chat_fields() | (self.config.options if self.kind is None else {})

    def check_prompts(self, prompts: dict[int, Expected]) -> list[Problem]:
        """There is no route to ask. The count of prompt tokens in each reply is compared instead."""
        self.check_context(prompts)
        if tokenized := [prompt for prompt in prompts.values() if prompt.tokenized]:
            self.vocabulary.learn_from(tokenized[0])
        return []

    def tokenize_body(self, text: str) -> dict[str, Any]:
        raise NotImplementedError("check_prompts never asks these servers to tokenize")

    def decode(self, requests: list[Request]) -> list[Output]:
        """Send the prompts that have a text. The server would read any other as different tokens."""
        has_text = [self.vocabulary.text_of(request.ids) is not None for request in requests]
        sent = [request for request, is_sent in zip(requests, has_text, strict=True) if is_sent]
        outputs = iter(super().decode(sent) if sent else ())
        unsent = replace(Output.of([], top_k=self.job.top_k), unknown="no-text")
        return [next(outputs) if is_sent else unsent for is_sent in has_text]

    def body(self, request: Request, salt: str) -> dict[str, Any]:
        return self.text_body(self.vocabulary.text_of(request.ids) or "", self._tokens_to_ask(request))

    def output(self, request: Request, reply: bytes) -> Output:
        completion, asked = self.text_reply(reply), self._tokens_to_ask(request)
        if self.config.tokenize and completion.prompt_count not in (None, len(request.ids)):
            fault = (
                f"the server makes {completion.prompt_count} tokens of this prompt, and the model's tokenizer "
                f"{len(request.ids)}"
            )
            return replace(Output.of([], top_k=self.job.top_k), wrong_prompt=fault)
        if completion.text.strip("\ufffd") and not completion.tokens:
            raise SetupMistake(
                "the server lists no tokens under `logprobs`, and its text alone does not tell which tokens it chose. "
                "Turn its log-probabilities on, or set `text_only = true` on the target."
            )
        if (count := max(completion.count or 0, len(completion.tokens))) > asked:
            raise EngineFailure("long-output", f"the server generated {count} tokens, and {asked} were asked for")
        # llama-server lists a drafted token as certain, and without candidates.
        if {each.logprob for each in completion.tokens if not each.candidates} == {0}:
            if any(each.candidates for each in completion.tokens):
                self.record_drafting()
            tokens = [each if each.candidates else replace(each, logprob=None) for each in completion.tokens]
            completion = replace(completion, tokens=tokens)
        positions, is_whole = read_tokens(completion, self.vocabulary)
        ids = [token for token, _ in positions]
        logprobs = [candidates for _, candidates in positions] if self.job.target.logprobs else None
        output = output_of(ids, logprobs, self.job.top_k).head(request.max_new_tokens)
        if len(ids) >= request.max_new_tokens or (ids and ids[-1] in self.job.eos_ids):
            return output
        if completion.finish_reason == "length" and completion.count is not None and completion.count < asked:
            return self.ended(request, output, "length")
        if completion.finish_reason != "stop" or not (is_whole or self._ends_on_blank(completion, len(ids))):
            return replace(output, unknown="hidden-token")
        if ids and completion.count == len(ids) and self.vocabulary.is_special(ids[-1]):
            return self.ended(request, output, "stop")
        return replace(output, unknown="hidden-end")

    def _ends_on_blank(self, completion: TextReply, known: int) -> bool:
        """Return whether the only unknown token is the last, which is listed without any text, as an end token is."""
        return [listed.data for listed in completion.tokens[known:]] == [b""]

    def _tokens_to_ask(self, request: Request) -> int:
        """Ask for a few more tokens than are judged, because servers withhold those of an unfinished character."""
        room = (self.served.context or sys.maxsize) - len(request.ids) - request.max_new_tokens
        return request.max_new_tokens + max(min(LONGEST_UNFINISHED, room), 0)
