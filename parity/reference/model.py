"""The reference model and its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from parity.engines.base import Job
from parity.engines.transcripts.images import image_urls, takes_images, without_images
from parity.errors import BadInput, EngineFailure, brief
from parity.reference.hf.engine import TransformersEngine
from parity.reference.hf.loading import context_length, end_tokens, load_model, load_tokenizer
from parity.store.records.golden import Expected
from parity.store.records.row import Backend, Pin, Prompt
from parity.store.records.target_table import make_target
from parity.store.records.trace import Output, Request
from parity.store.workspace.pins import Weights
from parity.store.workspace.root import Workspace

if TYPE_CHECKING:
    from parity.reference.prefixes import SharedPrefix

_SHOWN_TOKENS = 48


class Reference(TransformersEngine):
    """Computes in float32 from one copy of the weights, which keeps the checkpoint's dtype.

    Once started, it knows its vocabulary and its end tokens.
    """

    saves_memory = True
    sees_images = False
    """Whether it loads the vision tower even where transformers has a class for the text alone."""
    _shared: "SharedPrefix | None" = None

    def __init__(
        self,
        workspace: Workspace,
        pin: Pin,
        weights: Path | None = None,
        backend: Backend = "cpu",
        batch_size: int = 16,
    ) -> None:
        target = make_target("transformers", backend, "float32", tf32=False, batch_size=batch_size)
        super().__init__(Job(workspace, pin, target, weights=weights))

    def start(self) -> None:
        try:
            super().start()
        except EngineFailure as failure:
            raise BadInput(str(failure)) from None
        config = self.checkpoint.config
        self.vocab_size: int = config.get_text_config().vocab_size
        self.context = context_length(config)
        self.job = self.job.but(eos_ids=end_tokens(self.weights, config), vocab_size=self.vocab_size)

    def load(self) -> None:
        from parity.reference.storage import StoredWeights, matrices_as_stored

        self.checkpoint.keeps_tower = self.sees_images
        skeleton = self.checkpoint.skeleton("float32")
        with matrices_as_stored(self.checkpoint, skeleton):
            model = load_model(self.checkpoint, "float32", None, self.place(skeleton, itemsize=4))
        self._stored = StoredWeights(model, self.checkpoint, self.device.torch_name)
        self.adopt(model, no_graph="the weights are widened as they are used")
        self.allow_chunks()

    def stop(self) -> None:
        vars(self).pop("_stored", None)
        super().stop()

    @cached_property
    def prefills_in_parts(self) -> bool:
        """Whether a prompt can be continued from the cache of its beginning. Ask while it computes in float32."""
        from parity.reference.hf.decoding import prefills_in_parts

        return prefills_in_parts(self.model)

    @contextmanager
    def sharing_prefixes(self, prompts: list[Expected]) -> Iterator[None]:
        """Decode each long prompt from what it has in common with the one before. The model must not change."""
        from parity.reference.prefixes import SharedPrefix

        self._shared = SharedPrefix(self.model, [prompt.prompt_ids for prompt in prompts])
        try:
            yield
        finally:
            self._shared = None

    def _decode(self, batch: list[Request]) -> list[Output]:
        from parity.reference.hf.decoding import PART_TOKENS, decode_batch
        from parity.reference.prefixes import SharingStepper

        if not (self._shared and len(batch) == 1 and len(batch[0].ids) > PART_TOKENS and self.prefills_in_parts):
            if self._shared:
                self._shared.forget()  # this batch needs the memory
            return super()._decode(batch)
        return decode_batch(self.model, batch, self.job.eos_ids, self.job.top_k, partial(SharingStepper, self._shared))

    @contextmanager
    def computing_in(self, dtype: str, attention: str | None = None) -> Iterator[Any]:
        """Yield the model as it would compute if it had been loaded in this dtype and with this attention."""
        from parity.reference.patching import applied

        config = self.model.config
        parts = {"": config} | {name: getattr(config, name, None) for name in config.sub_configs}
        before = {name: part._attn_implementation for name, part in parts.items() if part}
        try:
            if attention:
                self.model.set_attn_implementation(attention)
            with applied(self._stored.edits_for(dtype)):
                yield self.model
        finally:
            if attention:
                self.model.set_attn_implementation(before)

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
        if image_urls(prompt.messages) and not takes_images(vars(self.checkpoint.config)):
            raise BadInput(f"{where}: the prompt has an image, and the model takes none.")
        try:
            # An oracle holds a conversation's text. Its images are left to the stage `images`.
            messages = [without_images(each) for each in prompt.messages or ()]
            text = prompt.text or self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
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


class WeightlessReference(Reference):
    """Knows the pinned model's tokenizer, vocabulary and end tokens. It loads no weights, and so cannot decode."""

    def files_to_load(self) -> Weights:
        return self.weights

    def load(self) -> None:
        pass
