"""The faults that take another pass of the reference to try: another prompt, or another constant in the model."""

import unicodedata
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from parity.engines.transcripts.spelling import LeftOut
from parity.engines.transcripts.transcript import Body
from parity.judge.known_faults import ATTENTION_SCALE, LOGIT_SCALE, NORM_EPSILON, ROPE_THETA, KnownFault
from parity.reference.faults import PLANT
from parity.reference.patching import ModelChange
from parity.reference.transcripts.prompts import Prompter, RenderedPrompt
from parity.store.records.judgement import CauseName

Messages = list[Body]
Reprompt = Callable[[Prompter, Body, RenderedPrompt], list[int]]
_FACTORS = {
    ROPE_THETA: (0.01, 0.1, 0.4, 0.7, 1.4, 2.5, 10),
    NORM_EPSILON: (10, 100),
    ATTENTION_SCALE: (0.7, 0.9, 1.1, 1.4),
    LOGIT_SCALE: (0.8, 1.25),
}


@dataclass(frozen=True)
class Suspect:
    cause: CauseName
    words: str
    reprompt: Reprompt | None = None
    constant: tuple[KnownFault, float] | None = None
    """A value of the model, and the factor by which it is off."""

    @classmethod
    def of_constant(cls, fault: KnownFault, factor: float) -> "Suspect":
        return cls(fault.cause, fault.describe(factor - 1), constant=(fault, factor))

    def prompt_ids(self, prompter: Prompter, request: Body, prompt: RenderedPrompt) -> list[int]:
        """Return the prompt that an engine with this fault runs. It is the right one where the fault does not apply."""
        try:
            return prompt.with_images((self.reprompt and self.reprompt(prompter, request, prompt)) or prompt.ids)
        except LeftOut:
            return prompt.ids

    def change(self, model: Any) -> ModelChange:
        return PLANT[self.constant[0]](model, self.constant[1]) if self.constant else ModelChange()


def _of_request(words: str, edit: Callable[[Body], Body]) -> Suspect:
    def reprompt(prompter: Prompter, request: Body, _: RenderedPrompt) -> list[int]:
        edited = edit(request) if request.get("messages") else request
        return prompter.prompt(edited).ids if edited != request and edited["messages"] else []

    return Suspect("chat-template", words, reprompt)


def _of_messages(words: str, edit: Callable[[Messages], Messages]) -> Suspect:
    return _of_request(words, lambda request: request | {"messages": edit(request["messages"])})


def _of_contents(words: str, edit: Callable[[str], str]) -> Suspect:
    def edited(message: Body) -> Body:
        return message | {"content": edit(message["content"])} if isinstance(message.get("content"), str) else message

    return _of_messages(words, lambda messages: [edited(each) for each in messages])


def _of_text(words: str, edit: Callable[[str], str], cause: CauseName = "chat-template") -> Suspect:
    def reprompt(prompter: Prompter, request: Body, prompt: RenderedPrompt) -> list[int]:
        edited = edit(prompt.text)
        return prompter.encode(edited, special=not request.get("messages")) if edited != prompt.text else []

    return Suspect(cause, words, reprompt)


def _normalized(form: Any) -> Suspect:
    return _of_text(
        f"the text is normalized to {form}", lambda text: unicodedata.normalize(form, text), "prompt-tokens"
    )


def _system(messages: Messages) -> Messages:
    return [each for each in messages if each["role"] in ("system", "developer")]


def _others(messages: Messages) -> Messages:
    return [each for each in messages if each not in _system(messages)]


def _from_first_user(prompter: Prompter, request: Body, prompt: RenderedPrompt) -> list[int]:
    """Leave out the whole system turn, even the one that the template supplies where the conversation has none."""
    if not (request.get("messages") and (header := prompter.user_header) and header in prompt.text):
        return []
    start = prompter.tokenizer.bos_token or ""
    start = start if prompt.text.startswith(start) and not header.startswith(start) else ""
    return prompter.encode(start + prompt.text[prompt.text.index(header) :])


def _marks(prompter: Prompter, name: str) -> list[int]:
    token = getattr(prompter.tokenizer, f"{name}_token_id")
    return [] if token is None else [token]


def _without_start(prompter: Prompter, _: Body, prompt: RenderedPrompt) -> list[int]:
    return prompt.ids[1:] if prompt.ids[:1] == _marks(prompter, "bos") else []


def _templated(prompter: Prompter, _: Body, prompt: RenderedPrompt) -> list[int]:
    return prompter.prompt({"messages": [{"role": "user", "content": prompt.text}]}).ids


SYSTEM_DROPPED = _of_messages("the system message is dropped", _others)
SYSTEM_DOUBLED = _of_messages("the system message is doubled", lambda all_: _system(all_[:1]) + all_)
NO_SYSTEM_TURN = Suspect("chat-template", "the system prompt is dropped", _from_first_user)
START_ADDED = Suspect(
    "chat-template", "a start token is added", lambda prompter, _, prompt: _marks(prompter, "bos") + prompt.ids
)
PROMPT_SUSPECTS = (
    SYSTEM_DROPPED,
    NO_SYSTEM_TURN,
    START_ADDED,
    Suspect("chat-template", "the start token is missing", _without_start),
    Suspect("chat-template", "an end token is added", lambda prompter, _, prompt: prompt.ids + _marks(prompter, "eos")),
    Suspect("chat-template", "the prompt is put into the template once more", _templated),
    _of_messages("a system message that comes late is dropped", lambda all_: all_[:1] + _others(all_[1:])),
    _of_messages("system messages are moved to the start", lambda all_: _system(all_) + _others(all_)),
    SYSTEM_DOUBLED,
    _of_messages("the last message is doubled", lambda all_: all_ + all_[-1:]),
    _of_messages("the earlier turns are dropped", lambda all_: _system(all_[:-1]) + all_[-1:]),
    _of_messages("the assistant's turns are dropped", lambda all_: [m for m in all_ if m["role"] != "assistant"]),
    _of_messages("a tool's result is dropped", lambda all_: [each for each in all_ if each["role"] != "tool"]),
    _of_request("the tools are dropped", lambda request: {key: request[key] for key in request.keys() - {"tools"}}),
    _of_request("the assistant's turn is not opened", lambda request: request | {"add_generation_prompt": False}),
    _of_contents("white space is trimmed from the messages", str.strip),
    _of_contents("runs of white space are collapsed", lambda text: " ".join(text.split())),
    _of_text("white space is trimmed from the end of the prompt", str.rstrip),
    _of_text("a line break is added to the prompt", lambda text: f"{text}\n"),
    _of_text("a space is put before the prompt", lambda text: f" {text}", "prompt-tokens"),
    *map(_normalized, ("NFC", "NFD", "NFKC")),
)
MODEL_SUSPECTS = tuple(Suspect.of_constant(fault, each) for fault, factors in _FACTORS.items() for each in factors)
RIVALS = {
    "a dropped system message": SYSTEM_DROPPED,
    "a dropped system prompt": NO_SYSTEM_TURN,
    "a second start token": START_ADDED,
    "a doubled system message": SYSTEM_DOUBLED,
    "RoPE theta 30% too low": Suspect.of_constant(ROPE_THETA, 0.7),
    "RoPE theta 40% too high": Suspect.of_constant(ROPE_THETA, 1.4),
}
"""Those that are too slight to show unless they are looked for, in the order in which an audit looks."""


def truncations(length: int) -> Iterator[Suspect]:
    """Yield the usual ways in which a prompt of this length is cut to a limit that a server does not state."""
    limits = [2**power for power in range(9, 24) if 2**power < length][-4:]
    for limit in reversed(limits):
        for head, part in ((4, "beginning"), (limit // 2, "middle")):

            def cut(_: Prompter, __: Body, prompt: RenderedPrompt, head: int = head, limit: int = limit) -> list[int]:
                return prompt.ids[:head] + prompt.ids[head - limit :] if len(prompt.ids) > limit else []

            yield Suspect("truncation", f"the {part} of a prompt of over about {limit:,} tokens is dropped", cut)
