"""The reference model and its tokenizer."""

from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from parity.engines.base import Job
from parity.engines.hf.engine import TransformersEngine
from parity.engines.hf.loading import context_length, end_tokens, load_tokenizer
from parity.errors import BadInput, EngineFailure, brief
from parity.schema.golden import Expected
from parity.schema.row import Backend, Pin, Prompt
from parity.schema.target_table import make_target
from parity.workspace.root import Workspace

_SHOWN_TOKENS = 48


class Reference(TransformersEngine):
    """The transformers engine in float32. Once started, it knows its vocabulary and its end tokens."""

    def __init__(self, workspace: Workspace, pin: Pin, weights: Path | None = None, backend: Backend = "cpu") -> None:
        super().__init__(
            Job(workspace, pin, make_target("transformers", backend, "float32", tf32=False), weights=weights)
        )

    def start(self) -> None:
        try:
            super().start()
        except EngineFailure as failure:
            raise BadInput(str(failure)) from None
        self.vocab_size: int = self.model.config.get_text_config().vocab_size
        self.context = context_length(self.model)
        self.job = self.job.but(eos_ids=end_tokens(self.weights, self.model), vocab_size=self.vocab_size)

    def variant(self, **settings: Any) -> TransformersEngine:
        """Return an engine for the same model with other target settings, not yet started."""
        return TransformersEngine(self.job.but(target=replace(self.job.target, **settings)))

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.weights, self.job.pin.trust_remote_code)

    def encode(self, case: str, prompt: Prompt, where: str) -> Expected:
        """Tokenize a prompt and check that it fits the model. The result has no output yet."""
        ids, text = self._ids_and_text(prompt, where)
        tokens = prompt.tokens or 1
        if not ids:
            raise BadInput(f"{where}: the tokenizer makes no tokens of this prompt.")
        if max(ids) >= self.vocab_size:
            raise BadInput(f"{where}: ID {max(ids)} is outside the model's vocabulary of {self.vocab_size}.")
        if self.context and len(ids) + tokens > self.context:
            raise BadInput(
                f"{where}: the prompt is too long. Its {len(ids):,} tokens and {tokens} to generate exceed the "
                f"model's context of {self.context:,}."
            )
        return Expected(case, ids, tokens, [], text, tokenized=prompt.text is not None, batch=prompt.batch)

    def _ids_and_text(self, prompt: Prompt, where: str) -> tuple[list[int], str | None]:
        if prompt.ids:
            cut = "..." if len(prompt.ids) > _SHOWN_TOKENS else ""
            known = self.tokenizer is not None and max(prompt.ids) < self.vocab_size
            return prompt.ids, cut + self._text(prompt.ids[-_SHOWN_TOKENS:]) if known else None
        if self.tokenizer is None:
            raise BadInput(f'{where}: the model has no tokenizer, so give its prompts as IDs: {{"ids": [...]}}.')
        if prompt.messages and not self.tokenizer.chat_template:
            raise BadInput(f"{where}: the model has no chat template, so it cannot take `messages`.")
        try:
            text = prompt.text or self.tokenizer.apply_chat_template(
                prompt.messages, add_generation_prompt=True, tokenize=False
            )
            return self.tokenizer(text, add_special_tokens=not prompt.messages)["input_ids"], text
        except Exception as error:  # a chat template is a program, and raises what it likes
            raise BadInput(f"{where}: the tokenizer refuses this prompt ({brief(error)}).") from None

    def _text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False))

    def token_texts(self, ids: set[int]) -> dict[int, str]:
        """Return each token's text as it reads in the middle of a text, with its leading space."""
        if self.tokenizer is None:
            return {}
        lead = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        before = self._text(lead)
        return {token: self._text([*lead, token]).removeprefix(before) for token in sorted(ids)}

    def with_texts(self, ids: list[int]) -> list[tuple[int, str | None]]:
        """Return each ID with its text. A character that spans several tokens is given to the last of them."""
        if self.tokenizer is None:
            return [(token, None) for token in ids]
        lead = self.tokenizer("a", add_special_tokens=False)["input_ids"]
        pairs: list[tuple[int, str | None]] = []
        pending: list[int] = []
        for token in ids:
            pending.append(token)
            text = self._text(lead + pending).removeprefix(self._text(lead))
            unfinished = text.endswith("\ufffd") and len(pending) < 4 and len(pairs) + 1 < len(ids)
            pairs.append((token, "" if unfinished else text))
            pending = pending if unfinished else []
        return pairs
