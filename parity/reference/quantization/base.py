"""What a quantized format implements. `registry.py` lists the formats."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from parity.errors import BadInput
from parity.reference.quantization.checkpoint import Checkpoint
from parity.store.records.judgement import Problem

Rounding = Callable[[Tensor], Tensor]
"""Rounds float32 activations, whose last axis is a product's inputs, and returns them in float32."""


@dataclass(frozen=True, slots=True)
class DequantizedTensor:
    """One tensor of a quantized model, with the name, shape and layout that the original checkpoint gives it."""

    name: str
    values: Tensor
    """In float32, on the CPU."""
    stored_as: str
    """The type in the format's own words, such as `Q4_K`, `int4` or `bfloat16`."""
    allowed_error: float = 0.0
    """The most that rounding to this type may lose, as the norm of the difference over the norm of the original.

    It includes room for weights with outliers. Zero means that the tensor is not quantized, and allows only the
    rounding to 16 bits.
    """
    round_inputs: Rounding | None = None
    """How an engine may round the activations that it multiplies with this tensor. None if it need not."""


class QuantizedWeights(ABC):
    """A file or folder in one format. It raises BadInput, by name, for a method or a tensor that it does not know."""

    calibrated: bool = False
    """Whether the method moves weights beyond the nearest value to make up for others, as GPTQ does."""
    rescaled: bool = False
    """Whether the method may move a scale for each channel between neighbouring tensors, as AWQ and SmoothQuant do."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    @abstractmethod
    def recognizes(cls, path: Path) -> bool:
        """Return whether a file or folder is in this format."""

    @property
    @abstractmethod
    def method(self) -> str:
        """The format and its main type, for reports, such as `GGUF Q4_K_M`."""

    def unknown_layout(self, original: Checkpoint) -> str | None:
        """Return why what differs from the pin may still be right. Such weights are then refused, and do not fail."""
        return None

    def refuse_if_in_doubt(self, original: Checkpoint, faults: list[str]) -> None:
        reason = self.unknown_layout(original) if faults else None
        if reason:
            raise BadInput(
                f"{reason}, so it cannot tell whether this is a fault: {faults[0]}. Check the engine with a file "
                "from llama.cpp's converter in F16 or BF16, which is judged without being compared."
            )

    @abstractmethod
    def check_headers(self, original: Checkpoint) -> None:
        """Raise whichever refusal shows in seconds. Only weights of an unknown layout may be sampled."""

    @abstractmethod
    def tensors(self, original: Checkpoint | None) -> Iterator[DequantizedTensor]:
        """Yield every tensor, quantized or not, one at a time. Without an `original`, these weights are the pin."""

    def differences(self, original: Checkpoint) -> list[Problem]:
        """Return how the constants and the tokenizer differ from the original's. Each code is a cause of `explain`.

        This default compares the `config.json` and the tokenizer of two folders.
        """
        from parity.reference.quantization.constants import folder_differences

        return folder_differences(Checkpoint(self.path), original)
