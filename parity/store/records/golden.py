"""The JSON half of a golden: everything that a reviewer reads."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from msgspec import Meta

from parity.store.records.codec import Record, Sha256, TokenId
from parity.store.records.edges import Edge, unreached
from parity.store.records.quantization import Quantization
from parity.store.records.row import Tokens

TOP_K = 10


class Expected(Record):
    """One prompt and what must follow it."""

    case: str
    prompt_ids: Annotated[list[TokenId], Meta(min_length=1)]
    tokens: Tokens
    output: Annotated[list[tuple[TokenId, str | None]], Meta(min_length=1)]
    """Each generated token as its ID and its text."""
    text: str | None = None
    """The prompt as a person reads it. For a long prompt given as IDs, only its end."""
    tokenized: bool = False
    """Whether `prompt_ids` is exactly what the tokenizer makes of `text`."""
    batch: str | None = None

    @property
    def ids(self) -> list[int]:
        return [token for token, _ in self.output]


class ImportedGaps(Record):
    """Another tool's distances below the oracle's best token. They hold only for the sequence `ids`."""

    ids: list[list[int]]
    millinats: list[list[int]]


class Golden(Record):
    format: int
    kind: Literal["oracle", "anchor", "quantized"]
    origin: Literal["captured", "reported", "imported", "trusted"]
    """An oracle is `trusted` if one of the row's targets made it, and not the float32 reference."""
    pin: Sha256
    """The digest of the pin's file hashes."""
    suite: Sha256
    """The digest of the prompts."""
    made_with: dict[str, Any]
    prompts: Annotated[list[Expected], Meta(min_length=1)]
    vocab_size: int | None = None
    eos_ids: list[TokenId] = []
    floats: Sha256 | None = None
    """The hash of the safetensors file beside it. A golden without one has IDs only."""
    noise: dict[str, float] = {}
    """The reference's own drift in each dtype."""
    texts: dict[int, str] = {}
    gaps: dict[str, ImportedGaps] = {}
    held: dict[int, int] = {}
    """For an anchor that is older than some prompts: how many tokens it holds of each, by the prompt's index."""
    quantization: Quantization | None = None
    """For a quantized target's golden, which takes the oracle's place for that target: what it was made for."""
    lacks: list[str] = []
    """The parts that the capture could not measure, and that the user agreed to do without."""
    edges: list[Edge] = []
    """The lengths at which the model starts to compute in another way, whether or not a prompt reaches them."""

    def edges_beyond(self, prompts: Iterable[int]) -> list[Edge]:
        """Return the edges that none of these prompts crosses."""
        asked = [self.prompts[index] for index in prompts]
        return unreached(self.edges, (len(each.prompt_ids) + len(each.output) - 1 for each in asked))

    def holds(self, prompt: int, position: int) -> bool:
        """Return whether a target must give exactly this golden's token at a position."""
        return prompt not in self.held or position < self.held[prompt]
