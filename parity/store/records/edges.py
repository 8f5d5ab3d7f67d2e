"""The lengths at which a model starts to compute in another way."""

from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta

from parity.store.records.codec import Name, Record

SLIDING_WINDOW, ATTENTION_CHUNK, SPARSE_ATTENTION = "sliding-window", "attention-chunk", "sparse-attention"
ATTENTION_TEMPERATURE, ROPE_SCALING, ROPE_SWITCH = "attention-temperature", "rope-scaling", "rope-switch"
STATE_CHUNK, PREFILL_CHUNK = "state-chunk", "prefill-chunk"
_WORDS = {
    SLIDING_WINDOW: "the sliding window of {} tokens",
    ATTENTION_CHUNK: "the attention chunk of {} tokens",
    SPARSE_ATTENTION: "sparse attention beyond {} tokens",
    ATTENTION_TEMPERATURE: "the attention temperature's step at {} tokens",
    ROPE_SCALING: "RoPE's original context of {} tokens",
    ROPE_SWITCH: "RoPE's switch to its long factors at {} tokens",
    STATE_CHUNK: "the recurrent layers' chunk of {} tokens",
    PREFILL_CHUNK: "a prefill chunk of {} tokens",
}


class Edge(Record):
    """Only a sequence of more than `length` tokens shows whether an engine has this part of the model right."""

    kind: Name
    length: Annotated[int, Meta(ge=1)]

    @property
    def case(self) -> str:
        """The name of the built-in case that crosses it."""
        return f"{self.kind}-{self.length}"

    def __str__(self) -> str:
        return _WORDS.get(self.kind, f"{self.kind} at {{}} tokens").format(f"{self.length:,}")


def unreached(edges: Iterable[Edge], lengths: Iterable[int]) -> list[Edge]:
    """Return the edges that no sequence crosses. A length counts a prompt and its output, less the last token."""
    longest = max(lengths, default=0)
    return [edge for edge in edges if edge.length >= longest]
