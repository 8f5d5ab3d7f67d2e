"""The result of comparing an engine's hidden states with the reference's. It is never part of a verdict."""

from typing import Literal

from parity.store.records.codec import FORMAT, Record

TensorStatus = Literal["matches", "wrong", "near-tie"]


class ComparedTensor(Record):
    """One of the engine's tensors. Each error is relative to the size of the reference's tensor."""

    name: str
    source: str
    """The name that it has in the engine's files."""
    stage: str
    """The layer that it belongs to, or else `embeddings`, `norm` or `logits`."""
    status: TensorStatus
    """It is `near-tie` if every one of its tokens may have been routed to other experts."""
    error: float
    """Against what the reference computes from the engine's own earlier tensors."""
    limit: float
    accumulated: float
    """Against the reference running on its own."""
    tokens: int
    near_ties: int
    """How many of the tokens were allowed the error that a change of experts would cause."""
    first_position: int | None
    """That of the first token that is wrong on its own, if one is."""


class WrongPart(Record):
    where: str
    """A block, or a layer or a range of layers if the given tensors narrow it no further."""
    layer: int | None
    """The layer that holds the suspects, if just one does."""
    suspects: list[str]
    tensor: str
    hint: str | None


class LayerComparison(Record):
    model: str
    pin: str
    """The hash of the pinned files."""
    created: str
    prompt_ids: list[int]
    dtype: str
    outcome: Literal["matches", "wrong", "inconclusive"]
    first_wrong: WrongPart | None
    stages: list[str]
    """All that the model has, in the order in which they run."""
    tensors: list[ComparedTensor]
    ignored: dict[str, str]
    """The engine's other tensors, each with the reason why it was not compared."""
    format: int = FORMAT

    @property
    def not_compared(self) -> list[str]:
        compared = {tensor.stage for tensor in self.tensors if tensor.status != "near-tie"}
        return [stage for stage in self.stages if stage not in compared]
