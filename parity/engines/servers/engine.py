"""The base class of engines behind HTTP. A subclass defines only its wire format."""

import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import msgspec

from parity.engines.base import Engine, EngineSettings, Job, SetupMistake, read_settings, with_log
from parity.engines.evidence import Evidence
from parity.engines.replies import parse_reply, prompt_difference, size_limit, storable
from parity.engines.servers.http import DESCRIBE_SECONDS, Connection, HttpReply, ServerClient
from parity.engines.servers.launch import Launcher
from parity.engines.servers.served import Served
from parity.errors import BadInput, CannotRun, EngineFailure
from parity.store.host.console import progress
from parity.store.records.golden import Expected
from parity.store.records.judgement import Problem
from parity.store.records.receipt import Identity
from parity.store.records.row import Argv
from parity.store.records.trace import Output, Request

T = TypeVar("T")

_ABOUT_CONTEXT = re.compile(r"context|max_model_len|too long|longer than|input length", re.IGNORECASE)
ABOUT_LOGPROBS = re.compile(r"log_?probs", re.IGNORECASE)
_ABOUT_MODEL = re.compile(r"\bmodel\b", re.IGNORECASE)


class _TokenizeReply(msgspec.Struct):
    tokens: list[int]


class ServerSettings(EngineSettings):
    """The keys of every server engine. One that needs more subclasses this."""

    url: str | None = None
    serve: Argv | None = None
    """The command that starts the server."""
    env: dict[str, str] = {}
    model: str | None = None
    """The name under which the server knows the model."""
    api_key_env: str | None = None
    tokenize: bool = True
    """Whether the server's tokenizer is compared with the golden's prompt IDs."""


class ServerEngine(Engine):
    settings_type: ClassVar[type[EngineSettings]] = ServerSettings
    config: ServerSettings
    route: str
    kind: ClassVar[str | None] = None
    """The only kind of server that this engine can talk to, as `ServerClient.identify` names it."""
    reserved_tokens: ClassVar[int] = 0
    """How many tokens of its context the server never uses."""
    context_setting: ClassVar[str] = "Give the server a context of {} tokens for each request."
    """How to make the context larger. `{}` stands for the size."""
    logprobs_setting: ClassVar[str] = "Let the server give more log-probabilities, or set `logprobs = false`."
    served: Served
    openai_base = "/v1"
    """Where its chat and completions routes are."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # A subclass is free to put something else in `config`.
        self._server = read_settings(job.target, ServerSettings)
        self._evidence = Evidence(job, local=False)
        self._launcher: Launcher | None = None
        self._has_run = False
        self._shared_salt = _salt()
        self._context_needed = 0

    @abstractmethod
    def describe(self) -> Served:
        """Ask the server for its version and model, using `ask`."""

    @abstractmethod
    def body(self, request: Request, salt: str) -> dict[str, Any]:
        """Return the JSON to post to `route`. Only requests with the same `salt` may share a cached prefix."""

    @abstractmethod
    def output(self, request: Request, reply: bytes) -> Output: ...

    @abstractmethod
    def tokenize_body(self, text: str) -> dict[str, Any]: ...

    def start(self) -> None:
        target, server = self.job.target, self._server
        if server.serve:
            self._launcher = Launcher(self.job, server.serve, server.url, server.api_key_env)
            self.connection = self._launcher.connection
        elif server.env:
            raise BadInput("`env` is for a server that parity starts with `serve`. It cannot reach one at a `url`.")
        elif server.url:
            self.connection = Connection(server.url, server.api_key_env)
        else:
            raise BadInput(f"the {target.engine} engine needs a `url`, or a `serve` command that starts the server.")
        self._evidence = Evidence(self.job, local=self.connection.is_local)
        if self._launcher:
            self._evidence.executables = self._launcher.program.executables
            self._launcher.start()
            self._evidence.started(self._launcher.program.processes())
        self.client = ServerClient(self.connection, target.engine, min(target.timeout, DESCRIBE_SECONDS))
        try:
            self.served = self.describe()
            if self.kind and not self.served.runtime.get("version"):
                self._check_kind()
        except CannotRun:
            if self._launcher and (ending := self._launcher.exit_reason(1)):
                raise EngineFailure("crash", with_log(f"the server {ending} before it served", self.log())) from None
            raise
        self._check(self.served)

    def stop(self) -> None:
        if self._launcher:
            self._launcher.stop()

    def finish(self) -> None:
        if self._launcher and (ending := self._launcher.exit_reason()):
            raise EngineFailure("crash", with_log(f"the server {ending} after its last reply", self.log()))

    def log(self) -> str:
        return self._launcher.log() if self._launcher else ""

    def identity(self) -> Identity:
        return self._evidence.identity()

    def ask(self, kind: type[T], *routes: str) -> T | None:
        """GET the first of these routes that the server has, and parse the reply. Return None if it has none."""
        return self.client.ask(kind, *routes)

    def decode(self, requests: list[Request]) -> list[Output]:
        if not any(request.shares_prefix for request in requests):
            self._shared_salt = _salt()
        self._need_context(len(each.ids) + each.max_new_tokens for each in requests)
        bodies = [self.body(each, self._shared_salt if each.shares_prefix else _salt()) for each in requests]
        with self._supervised():
            replies = self._post(self.route, bodies, size_limit(requests, self.job.top_k))
            self._raise_for(replies)
            self._has_run = True
            return [self.output(request, reply.body) for request, reply in zip(requests, replies, strict=True)]

    def ended(self, request: Request, output: Output, reason: str | None) -> Output:
        """Return the output, marked if the server ended it on a token that is not among the model's end tokens.

        `reason` is the server's own: "length" if it ran out of room, and anything else if it chose to stop.
        """
        if len(output.ids) >= request.max_new_tokens or (output.ids and output.ids[-1] in self.job.eos_ids):
            return output
        if reason != "length":
            return replace(output, stopped=bool(output.ids))
        if self.served.context is None:
            raise SetupMistake(
                f"the server ran out of room after {len(output.ids)} of {request.max_new_tokens} tokens, with a prompt "
                f"of {len(request.ids)}. {self._context_advice()}"
            )
        return output

    def chat_fields(self) -> dict[str, Any]:
        """Return what every request to the chat and completions routes must have."""
        name = self.served.model or self._server.model
        return {"model": name} if name else {}

    def shown_prompt(self, request: dict[str, Any]) -> list[int] | None:
        """Return the IDs that the server makes of a chat request, if it has a route that shows them."""
        return None

    def record_drafting(self) -> None:
        """Record that a reply shows speculative decoding."""
        self._evidence.runtime["speculative"] = True

    def check_context(self, prompts: dict[int, Expected]) -> None:
        """Raise SetupMistake if some prompt and its output do not fit. Several servers would cut them in silence."""
        sizes = {index: len(prompt.prompt_ids) + prompt.tokens for index, prompt in prompts.items()}
        self._need_context(sizes.values())
        if (context := self.served.context) and self._context_needed > context:
            case = prompts[max(sizes, key=sizes.__getitem__)].case
            too_long = {prompts[index].case for index, size in sizes.items() if size + self.reserved_tokens > context}
            fitting = [name for name in dict.fromkeys(each.case for each in prompts.values()) if name not in too_long]
            fewer = f" Or leave out what does not fit, with `cases = {json.dumps(fitting)}` on the target."
            raise SetupMistake(
                f"the server's context is {context} tokens, and the case {case} needs {self._context_needed}. "
                f"{self._context_advice()}{fewer if fitting else ''}"
            )

    def record_weights(self, served: Served) -> None:
        """Hash the files that the server names, if they are on this machine."""
        if served.source and self.connection.is_local and (self._launcher or Path(served.source).is_absolute()):
            for path in self.loaded_files(self.job.workspace.root / served.source):
                # A server that was already running may have loaded an older file of that name.
                self._evidence.named(path, proven=self._launcher is not None)

    def loaded_files(self, source: Path) -> list[Path]:
        """Return the files, or the folder, that the server reads when it is given `source`."""
        return [source]

    def check_prompts(self, prompts: dict[int, Expected]) -> list[Problem]:
        self.check_context(prompts)
        target = self.job.target
        problems: list[Problem] = []
        texts = [(index, each) for index, each in prompts.items() if each.tokenized and self._server.tokenize]
        for start in progress(range(0, len(texts), target.batch_size), "checking the tokenizer: batch"):
            batch = texts[start : start + target.batch_size]
            try:
                tokenized = self._tokenize([prompt.text or "" for _, prompt in batch])
            except EngineFailure as failure:
                message = f"{failure}. If this server cannot tokenize, set `tokenize = false` on the target"
                return [*problems, Problem(failure.code, message, batch[0][1].case)]
            if tokenized is None:
                break
            for (index, prompt), ids in zip(batch, tokenized, strict=True):
                if ids != prompt.prompt_ids:
                    message = f"the server {prompt_difference(prompt.prompt_ids, ids, self.job.decoder())}"
                    problems.append(Problem("prompt-tokens", message, prompt.case, index))
        return problems

    def _tokenize(self, texts: list[str]) -> list[list[int]] | None:
        limit = size_limit([], 0) + 256 * max(map(len, texts))
        replies = self._post("/tokenize", [self.tokenize_body(text) for text in texts], limit)
        if all(reply.no_such_route for reply in replies):
            return None
        self._raise_for(replies, "If it cannot tokenize, set `tokenize = false` on the target.")
        return [parse_reply(reply.body, _TokenizeReply).tokens for reply in replies]

    def _post(self, route: str, bodies: list[dict[str, Any]], limit: int) -> list[HttpReply]:
        if self._launcher and not self._launcher.running:
            self._launcher.start()
        return self.connection.post(route, bodies, self.job.target.timeout, limit)

    def _need_context(self, sizes: Iterable[int]) -> None:
        self._context_needed = max(self._context_needed, max(sizes, default=0) + self.reserved_tokens)

    def _context_advice(self) -> str:
        return self.context_setting.replace("{}", str(self._context_needed))

    def _check_kind(self) -> None:
        if (found := self.client.identify()) not in (None, "openai", self.kind):
            raise SetupMistake(
                f"the server at {self.connection.url} does not show its version. Is it a {self.kind} server? "
                f'It answers as {found} does, so set engine = "{found}" on the target.'
            )

    def _refusal(self, reply: HttpReply, otherwise: str) -> SetupMistake:
        """Return the error for a request that the server refused, with the setting that its message points to."""
        message = reply.error_message()
        if reply.rate_limited:
            return SetupMistake(f"{message}. Try later, or send fewer requests at once: --concurrency or `batch_size`.")
        advice = (
            (ABOUT_LOGPROBS, self.logprobs_setting),
            (_ABOUT_CONTEXT, self._context_advice()),
            (_ABOUT_MODEL, "Name the server's model in the target's `model`."),
        )
        return SetupMistake(f"{message}. {next((text for about, text in advice if about.search(message)), otherwise)}")

    def _raise_for(self, replies: list[HttpReply], advice: str = "Check the target's `engine` and `url`.") -> None:
        if failed := [reply for reply in replies if not reply.ok]:
            if all(reply.refused for reply in failed):
                raise self._refusal(failed[0], advice)
            failed = [reply for reply in failed if not reply.refused]
            if not self._has_run and all(reply.never_started for reply in replies):
                hint = f" Is it a {self.job.target.engine} server?" if failed[0].no_such_route else ""
                raise CannotRun(f"{failed[0].error_message()}.{hint}")
            raise EngineFailure("server-error", failed[0].error_message())

    @contextmanager
    def _supervised(self) -> Iterator[None]:
        """Stop a server that parity started if it has died or hung. The next batch starts another."""
        try:
            yield
            return
        except SetupMistake:
            raise
        except CannotRun as error:
            if not self._has_run and not (self._launcher and self._launcher.exit_reason()):
                raise
            code, message = "crash", f"the server stopped serving during the run: {error}"
        except EngineFailure as failure:
            code, message = failure.code, str(failure)
        self._has_run = True
        if self._launcher:
            if ending := self._launcher.exit_reason(1 if code == "crash" else 0):
                code, message = "crash", f"the server {ending}"
            if code in ("crash", "timeout"):
                self._launcher.stop()
        raise EngineFailure(code, with_log(self.connection.hide(message), self.log()))

    def _check(self, served: Served) -> None:
        job, evidence = self.job, self._evidence
        facts = {"server": job.target.engine, **served.runtime, "batch_size": job.target.batch_size}
        evidence.runtime = storable({name: value for name, value in facts.items() if value is not None})
        evidence.ran_on(served.device)
        self.record_weights(served)
        if reason := served.contradiction(job, self._server.model, verified=evidence.identity().weights == "verified"):
            evidence.wrong(reason)


def check_prompt_length(request: Request, read: int | None) -> None:
    """Raise EngineFailure if the server's count of prompt tokens, `read`, is not the number that was sent."""
    if read not in (None, len(request.ids)):
        raise EngineFailure("prompt-tokens", f"the server read {read} prompt tokens, and {len(request.ids)} were sent")


def _salt() -> str:
    return os.urandom(16).hex()
