"""Turning a request into the prompt that the model's own files give it."""

import inspect
import json
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from parity.engines.servers.vocabulary import Vocabulary
from parity.engines.transcripts.images import (
    MOST_IMAGES,
    NEEDS_EXTRA,
    can_read_images,
    image_urls,
    is_embedded,
    takes_images,
)
from parity.engines.transcripts.spelling import LeftOut
from parity.engines.transcripts.transcript import Body, Transcript
from parity.errors import brief
from parity.reference.images.passes import IdsWithImages, Variants, varied
from parity.reference.model import Reference

if TYPE_CHECKING:
    from parity.reference.images.processor import ModelProcessor

_DATE_FORM = re.compile(r"""strftime_now\(\s*["']([^"']+)""")
_MARKS = ("\ue000", "\ue001", "\ue002")
"""Characters for private use, by which a message can be found in a rendered prompt."""


@dataclass(frozen=True)
class RenderedPrompt:
    text: str
    ids: list[int]
    is_unsure: bool = False
    """Whether a correct server might have run slightly other tokens, and the transcript does not show which."""

    @property
    def images_digest(self) -> bytes:
        """It is empty for a prompt without images."""
        return self.ids.images.digest if isinstance(self.ids, IdsWithImages) else b""

    def with_images(self, ids: list[int]) -> list[int]:
        """Return other IDs with this prompt's images, or this prompt's own if they have no room for those."""
        if isinstance(ids, IdsWithImages) or not isinstance(self.ids, IdsWithImages):
            return ids
        token = self.ids.images.token
        return IdsWithImages(ids, self.ids.images) if ids.count(token) == self.ids.count(token) else self.ids


class Prompter:
    def __init__(self, reference: Reference, vocabulary: Vocabulary) -> None:
        self.tokenizer, self._reference, self._vocabulary = reference.tokenizer, reference, vocabulary

    @cached_property
    def processor(self) -> "ModelProcessor":
        if not takes_images(vars(self._reference.checkpoint.config)):
            raise LeftOut("the prompt has an image, and the model takes none")
        if not can_read_images():
            raise LeftOut(NEEDS_EXTRA)
        from parity.reference.images.processor import ModelProcessor

        return ModelProcessor(self._reference.checkpoint, self._reference.model)

    @property
    def has_template(self) -> bool:
        return bool(self.tokenizer.chat_template)

    def of_transcript(self, transcript: Transcript, variants: Variants = ()) -> RenderedPrompt:
        """Return the right prompt that fits what the server shows. Raise LeftOut if the model's files give none.

        Several may be right: today's date depends on the server's time zone, and transformers splits some texts
        otherwise than the model's own tokenizer.json does.
        """
        now = transcript.created if transcript.created and 0 < transcript.created < 2**33 else time.time()
        dated = [self.prompt(transcript.request, now, variants)]
        if isinstance(dated[0].ids, IdsWithImages):
            return dated[0]
        dated += [self.prompt(transcript.request, now + hours * 3600) for hours in (-12, 14) if dated[0].is_unsure]
        readings = {tuple(ids): each.text for each in dated for ids in (each.ids, self._by_own_file(each))}
        shown, count = tuple(transcript.prompt_ids or ()), transcript.prompt_count
        fitting = [ids for ids in readings if (ids == shown if shown else count in (None, len(ids)))]
        ids = next(iter(fitting or readings))
        is_unsure = len(fitting) > 1 or (dated[0].is_unsure and not (shown and fitting))
        return RenderedPrompt(readings[ids], list(ids), is_unsure)

    def _by_own_file(self, prompt: RenderedPrompt) -> list[int]:
        usual = self.encode(prompt.text)
        starts = [at for at in range(len(prompt.ids) - len(usual) + 1) if prompt.ids[at : at + len(usual)] == usual]
        if not (usual and starts):
            return prompt.ids
        own = self._vocabulary.plain_ids(prompt.text.encode(errors="replace").decode())
        return prompt.ids[: starts[0]] + own + prompt.ids[starts[0] + len(usual) :]

    def prompt(self, request: Body, now: float | None = None, variants: Variants = ()) -> RenderedPrompt:
        """Return the prompt as transformers makes it at the time `now`. It is unsure if it holds the date."""
        if request.get("messages"):
            urls = image_urls(request["messages"])
            if not all(map(is_embedded, urls)):
                raise LeftOut("the prompt names an image by its URL, and parity fetches none")
            if len(urls) > MOST_IMAGES:
                raise LeftOut(f"the prompt has more than {MOST_IMAGES} images")
            text, is_dated = self.render(request, variants), False
            for form in _DATE_FORM.findall(str(self.tokenizer.chat_template)):
                if (today := time.strftime(form)) in text:
                    text, is_dated = text.replace(today, time.strftime(form, time.gmtime(now)), 1), True
            ids = self.processor.ids(text, urls, variants) if urls else self.encode(text)
            return RenderedPrompt(text, ids, is_dated)
        prompt = request["prompt"]
        if isinstance(prompt, list):
            return RenderedPrompt("", prompt)
        # A client that applies the template itself has already put the start token there.
        is_rendered = self.tokenizer.bos_token and prompt.startswith(self.tokenizer.bos_token)
        return RenderedPrompt(prompt, self.encode(prompt, special=request.get("add_special_tokens", not is_rendered)))

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        return list(self.tokenizer(text.encode(errors="replace").decode(), add_special_tokens=special)["input_ids"])

    def render(self, request: Body, variants: Variants = ()) -> str:
        if not self.has_template:
            raise LeftOut("the model has no chat template")
        own = inspect.signature(self.tokenizer.apply_chat_template).parameters
        options = {key: value for key, value in (request.get("chat_template_kwargs") or {}).items() if key not in own}
        passed_on = ("tools", "documents", "add_generation_prompt", "continue_final_message", "reasoning_effort")
        options |= {key: request[key] for key in passed_on if request.get(key) is not None}
        options.setdefault("add_generation_prompt", not options.get("continue_final_message"))
        has_images = bool(image_urls(request["messages"]))
        if has_images and isinstance(template := self.processor.own.chat_template, str):
            options["chat_template"] = template
        try:
            messages = [_for_template(each, has_images or self._takes_parts, variants) for each in request["messages"]]
            return str(self.tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except LeftOut:
            raise
        except Exception as error:  # a chat template is a program, and raises what it likes
            raise LeftOut(f"the model's template refuses the conversation ({brief(error, 80)})") from None

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template shows a message's content only if that is a list of parts."""
        with suppress(Exception):  # a template that refuses plain text
            messages = [{"role": "user", "content": _MARKS[0]}]
            return _MARKS[0] not in self.tokenizer.apply_chat_template(messages, tokenize=False)
        return True

    @cached_property
    def image_marker(self) -> str:
        """What the template puts in an image's place."""
        first, last = ({"type": "text", "text": mark} for mark in _MARKS[:2])
        text = self.render({"messages": [{"role": "user", "content": [first, {"type": "image_url"}, last]}]})
        return text.partition(_MARKS[0])[2].partition(_MARKS[1])[0] or str(self.processor.own.image_token)

    @cached_property
    def user_header(self) -> str:
        """What the template puts before a user's message."""
        turns = [
            {"role": role, "content": mark} for role, mark in zip(("user", "assistant", "user"), _MARKS, strict=True)
        ]
        text = self.render({"messages": turns, "add_generation_prompt": False})
        between, closer = text.partition(_MARKS[1])[2].partition(_MARKS[2])[0], text.partition(_MARKS[2])[2]
        return between.removeprefix(closer)


def _for_template(message: Body, takes_parts: bool, variants: Variants) -> Body:
    """Return a message as servers hand it to a template: its parts joined, and a tool call's arguments parsed."""
    content = message.get("content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if other := [part.get("type") for part in parts if part.get("type") not in ("text", "image_url")]:
        raise LeftOut(f"the prompt has a part of the type `{other[0]}`")
    parts = varied(variants, "parts", [part if part["type"] == "text" else {"type": "image"} for part in parts])
    message = message | {"content": parts if takes_parts else "\n".join(part["text"] for part in parts)}
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [call | {"function": _with_parsed_arguments(call["function"])} for call in calls]
    return message


def _with_parsed_arguments(function: Body) -> Body:
    arguments = function.get("arguments") or "{}"
    return function | {"arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
