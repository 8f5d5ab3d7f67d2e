"""The server at a URL: the target that reaches it, and the set-up mistakes that show before anything is decoded."""

import os
from dataclasses import dataclass
from typing import Any

from parity.checking.request import CheckRequest
from parity.engines.servers.detect import Detected, detect
from parity.engines.servers.served import Served, hidden_size_of
from parity.errors import CannotRun
from parity.host.console import note
from parity.schema.golden import Expected
from parity.schema.row import Pin

KEY_VARIABLE = "PARITY_API_KEY"
"""The variable that holds a server's key, if no other is named. No other program's key is ever sent unasked."""
_CONTEXT_SETTINGS = {
    "llama-cpp": "a larger --ctx-size (each of its --parallel slots gets a share)",
    "vllm": "a larger --max-model-len",
    "sglang": "a larger --context-length",
    "ollama": "a larger OLLAMA_CONTEXT_LENGTH",
}


@dataclass(frozen=True, slots=True)
class FoundServer:
    url: str
    key_variable: str | None
    facts: Detected
    concurrency: int | None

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

    def check_model(self, request: CheckRequest, pin: Pin, config: dict[str, Any]) -> None:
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
        repo = Served({}, source=facts.source).repo
        if not (repo and pin.repo) or request.quantized or facts.quantization or request.served_model:
            return
        # An older hub name, such as gpt2, has no owner.
        if pin.repo.lower() not in (repo.lower(), repo.lower().partition("/")[2]):
            raise CannotRun(
                f"the server at {self.url} holds another model: {repo}, and not {model}. Pass --model {repo} or, "
                f"if that is a copy of {model}, --served-model {facts.model or repo}."
            )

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


def _length(prompt: Expected) -> int:
    return len(prompt.prompt_ids) + prompt.tokens
