"""The server at a URL: the target that reaches it, and the set-up mistakes that show before anything is decoded."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.engines.base import Job
from parity.engines.follow import free_run
from parity.engines.registry import engine_class
from parity.engines.servers.detect import Detected, detect
from parity.engines.servers.served import Served, hidden_size_of
from parity.errors import CannotRun, EngineFailure
from parity.run.check.request import CheckRequest
from parity.store.host.console import note
from parity.store.records.golden import Expected

KEY_VARIABLE = "PARITY_API_KEY"
"""The variable that holds a server's key, if no other is named. No other program's key is ever sent unasked."""
_CONTEXT_SETTINGS = {
    "llama-cpp": "a larger --ctx-size (each of its --parallel slots gets a share)",
    "vllm": "a larger --max-model-len",
    "sglang": "a larger --context-length",
    "ollama": "a larger OLLAMA_CONTEXT_LENGTH",
}


@dataclass(slots=True)
class FoundServer:
    url: str
    key_variable: str | None
    facts: Detected
    concurrency: int | None
    first_failure: str | None = None
    """What was wrong with its reply to `try_one_token`."""

    @classmethod
    def at(cls, url: str, request: CheckRequest, engine: str | None = None, name: str | None = None) -> "FoundServer":
        """Ask a server what it is. `engine` and `name` are its kind and its name for the model, if they are known."""
        variable = request.api_key_env or (KEY_VARIABLE if os.environ.get(KEY_VARIABLE) else None)
        facts = detect(url, variable, engine=engine, model=name or request.model, required=bool(name))
        shown = [facts.version, facts.quantization or facts.dtype, facts.context and f"a context of {facts.context:,}"]
        note(f"found {', '.join(map(str, filter(None, [facts.engine, *shown])))}")
        return cls(facts.url, variable, facts, request.concurrency)

    def target_keys(self, name: str | None = None) -> dict[str, Any]:
        keys: dict[str, Any] = {"url": self.url, "model": name or self.facts.model, "api_key_env": self.key_variable}
        keys |= {"engine": self.facts.engine, "batch_size": self.concurrency}
        return {key: value for key, value in keys.items() if value}

    def check_model(self, request: CheckRequest, config: dict[str, Any]) -> None:
        """Refuse a server whose model has another shape than `config` describes, or is from another repository."""
        facts, model = self.facts, request.model
        shapes = {
            "a vocabulary of": (facts.vocab_size, config.get("vocab_size")),
            "a hidden size of": (facts.hidden_size, hidden_size_of(config)),
        }
        for what, (found, expected) in shapes.items():
            if found and expected and found != expected:
                held = facts.model or next(iter(facts.names), None) or "its model"
                raise CannotRun(
                    f"the server at {self.url} holds another model: {held} has {what} {found:,}, and {model} has "
                    f"{expected:,}. Give --model the checkpoint that the server's model was made from."
                )
        if request.quantized or facts.quantization or request.served_model or Path(model).expanduser().is_dir():
            return
        if self.repo and not self.holds(model):
            raise CannotRun(
                f"the server at {self.url} holds another model: {self.repo}, and not {model}. Pass --model "
                f"{self.repo}. If that is a quantized copy of {model}, pass --quantized {self.repo} instead, and if "
                f"it is an exact one, --served-model {facts.model or self.repo}."
            )

    @property
    def repo(self) -> str | None:
        return Served({}, source=self.facts.source).repo

    def holds(self, repo: str) -> bool:
        """Return whether the server says that it loaded this repository. An older name, such as gpt2, has no owner."""
        own = (self.repo or "").lower()
        return repo.lower() in (own, own.partition("/")[2])

    def fits(self, prompt: Expected) -> bool:
        return not self.facts.context or _length(prompt) <= self.facts.context

    def check_context(self, prompts: list[Expected]) -> None:
        if not self.fits(longest := max(prompts, key=_length)):
            setting = _CONTEXT_SETTINGS.get(self.facts.engine, "a larger context")
            raise CannotRun(
                f"the context of the server at {self.url} is too small. It holds {self.facts.context:,} tokens, and "
                f"the longest prompt has {len(longest.prompt_ids):,} with {longest.tokens:,} more to generate. Start "
                f"the server with {setting}, or ask for fewer --tokens."
            )

    def try_one_token(self, job: Job, prompt: Expected) -> None:
        """Raise what a run would if the server refuses such requests. A wrong reply is left for the run to judge."""
        try:
            with engine_class(job.target.engine)(job) as engine:
                problems = free_run(engine, [replace(prompt, tokens=1)], [0], "asking for one token").problems
            self.first_failure = problems[0].message if problems else None
        except EngineFailure as failure:
            self.first_failure = str(failure)


def _length(prompt: Expected) -> int:
    return len(prompt.prompt_ids) + prompt.tokens
