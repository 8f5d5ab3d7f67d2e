"""What every stage works with: a started server, a started reference, and the requests that both understand."""

import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from parity.engines.servers.engine import ServerEngine
from parity.engines.transcripts.client import ChatClient
from parity.engines.transcripts.spelling import LeftOut
from parity.engines.transcripts.transcript import Body, Transcript, sampler_of
from parity.errors import CannotRun
from parity.explain.replies.naming import NamedFault
from parity.explain.replies.reproducer import ScriptPlan, plans_for
from parity.judge.replies.alternatives import NO_CUT_OFFS
from parity.reference.cases.texts import drawn_text
from parity.reference.transcripts.scorer import Scorer
from parity.reference.transcripts.suspects import Suspect
from parity.run.stages.auditor import Auditor
from parity.store.records.judgement import Stage
from parity.store.records.sampler import Sampler
from parity.store.workspace.job import JobSpec

Messages = list[Body]

_CANDIDATES = 5
_LONGEST_PREAMBLE = 512
"""The tokens that a template may add by itself."""
_NO_SEED = (None, -1, 2**32 - 1)
_TASKS = ("Go on with this: ", "Write a few lines that begin: ", "Make up a story from this: ", "What comes next? ")


class NoRoute(Exception):
    """The server lacks the route that a stage needs."""


@dataclass(frozen=True)
class StageOutcome:
    stage: Stage
    plans: Callable[[], Iterable[ScriptPlan]] = tuple
    """For a failure, the scripts that may show it."""


def says(role: str, content: str) -> Body:
    return {"role": role, "content": content}


@dataclass
class Session:
    job: JobSpec
    engine: ServerEngine
    start_scorer: Callable[[], Scorer]
    seed: int
    chance: float
    """The most that one stage may fail a correct server by chance."""
    passed: list[str] = field(default_factory=list)
    """The stages that have passed so far."""

    def __post_init__(self) -> None:
        engine, target = self.engine, self.job.target
        self.draw, fields = random.Random(self.seed), engine.chat_fields()
        self.client = ChatClient(engine.connection, engine.openai_base, fields, target.timeout, target.batch_size)

    @cached_property
    def scorer(self) -> Scorer:
        return self.start_scorer()

    @property
    def is_llama_cpp(self) -> bool:
        return self.engine.kind == "llama-cpp" or self.engine.served.runtime.get("owner") == "llamacpp"

    def _has_route(self, request: Body) -> bool:
        [exchange] = self.client.ask([request | {"max_tokens": 1, "temperature": 0}])
        if exchange.is_refused and not exchange.reply.no_such_route and exchange.reply.status != 500:
            raise CannotRun(f"{exchange.reply.error_message()}.")
        return not exchange.reply.no_such_route

    @cached_property
    def has_chat(self) -> bool:
        return self.scorer.prompter.has_template and self._has_route({"messages": [says("user", "Hello")]})

    @cached_property
    def has_completions(self) -> bool:
        """Ollama puts even these prompts into a template."""
        return self.engine.kind != "ollama" and self._has_route({"prompt": "Hello"})

    @cached_property
    def takes_system(self) -> bool:
        return self.is_accepted({"messages": [says("system", "Be brief."), says("user", "Hello")]})

    @cached_property
    def context(self) -> int:
        """The most tokens that both the model and the server take in one request."""
        return min(filter(None, (self.engine.served.context, self.scorer.reference.context)), default=1 << 24)

    def fits(self, request: Body) -> bool:
        """Return whether a request leaves room for its reply. Only one that is nearly too long is tokenized."""
        room: int = self.context - request["max_tokens"] - 1
        return len(str(request)) + _LONGEST_PREAMBLE < room or len(self.scorer.prompter.prompt(request).ids) < room

    def is_accepted(self, request: Body) -> bool:
        """Return whether the model's own template takes a conversation."""
        try:
            return bool(self.scorer.prompter.prompt(request))
        except LeftOut:
            return False

    @cached_property
    def _optional(self) -> tuple[Body, Body]:
        """The fields that ask for log-probabilities and for a stream, each if the server gives that."""
        hello = self.asking([says("user", "Hello")]) | {"max_tokens": 2, "temperature": 0}
        listing = {"logprobs": True, "top_logprobs": _CANDIDATES} if self.has_chat else {"logprobs": _CANDIDATES}
        streams: list[Body] = [{"stream": True, "stream_options": {"include_usage": True}}, {"stream": True}]
        stream = next((each for each in streams if not self.client.ask([hello | each])[0].is_refused), {})
        lists = self.job.target.logprobs and self.client.ask([hello | listing])[0].transcript("a greeting").listed
        return listing if lists else {}, stream

    @property
    def logprobs(self) -> Body:
        return self._optional[0]

    @property
    def stream(self) -> Body:
        return self._optional[1]

    def asking(self, messages: Messages) -> Body:
        """Return a conversation as a request for the chat route, or else as one text for the completions route."""
        if not self.has_chat:
            if not self.has_completions:
                raise NoRoute("the server has neither a chat route nor one for completions")
            return {"prompt": "\n\n".join(each["content"] for each in messages)}
        if messages[0]["role"] == "system" and not self.takes_system:
            system, first, *rest = messages
            messages = [says("user", f"{system['content']}\n\n{first['content']}"), *rest]
        return {"messages": messages}

    def question(self) -> Body:
        """Return a user's message that has many good answers."""
        task = self.draw.choice(_TASKS) if self.has_chat else ""
        text = task + drawn_text(self.draw, self.draw.randrange(1000))
        return says("user", text[: self.context // 3].rstrip())

    @cached_property
    def shown_cut_offs(self) -> dict[str, float]:
        return sampler_of(self.engine.served.sampler).cut_offs

    @property
    def has_one_seed(self) -> bool:
        """Whether the server shows that it gives the same seed to every request that names none."""
        return self.engine.served.sampler.get("seed") not in _NO_SEED

    def sampling(self, **settings: float) -> Body:
        """Return a request's sampling fields, with those of the server's own cut-offs turned off that it shows."""
        seed = {"seed": self.draw.randrange(2**31)} if self.has_one_seed or self.draw.random() < 0.25 else {}
        return {name: NO_CUT_OFFS[name] for name in self.shown_cut_offs} | seed | settings

    def auditor(self, share: float = 1, rivals: Mapping[str, Suspect] | None = None) -> Auditor:
        declared = self.job.target.sampler.over(Sampler(temperature_last=self.is_llama_cpp or None))
        return Auditor(self.scorer, share * self.chance, declared, rivals or {})

    def transcripts(
        self, requests: Mapping[str, Body], concurrency: int | None = None, *, shows_prompts: bool = False
    ) -> list[Transcript]:
        """Send the requests, which are keyed by the words that name them."""
        exchanges = self.client.ask(requests.values(), concurrency)
        found = [exchange.transcript(where) for where, exchange in zip(requests, exchanges, strict=True)]
        refusals = {
            each.where: exchange.response["error"]
            for each, exchange in zip(found, exchanges, strict=True)
            if exchange.is_refused
        }
        found = [replace(each, left_out=refusals.get(each.where)) for each in found]
        if not shows_prompts:
            return found
        return [
            each
            if each.prompt_ids or each.left_out
            else replace(each, prompt_ids=self.engine.shown_prompt(each.request))
            for each in found
        ]

    def outcome(self, auditor: Auditor, fault: NamedFault | None = None) -> StageOutcome:
        """Return what an auditor has found, and how to show a failure in a script."""
        fault = fault or (auditor.fault() if auditor.has_failed else None)
        wrong, sampler = auditor.wrongly_prompted + auditor.worst, fault.sampler if fault else None
        return StageOutcome(auditor.stage(fault), lambda: plans_for(self.scorer, wrong, list(auditor.sample), sampler))
