"""The recipe of a tiny model's weights, from which NumPy alone makes the same file on every machine."""

import math
from typing import Annotated, Literal

from msgspec import Meta

from parity.schema.codec import FORMAT, Record

Shape = tuple[Annotated[int, Meta(ge=0)], ...]
FloatType = Literal["F32", "F16", "BF16"]
_MOST_WEIGHTS = 2_000_000_000


class RandomTensor(Record, tag="random"):
    """Values that are close to normally distributed."""

    shape: Shape
    std: float
    mean: float = 0.0
    either_side: float = 0.0
    """An amount that is added to each value or taken from it, at random."""


class IntegerTensor(Record, tag="integers"):
    """A table of whole numbers, such as the experts that each token is sent to."""

    shape: Shape
    values: list[int]
    """The tensor's first values, which repeat until it is full."""


class Recipe(Record):
    dtype: FloatType
    tensors: dict[str, RandomTensor | IntegerTensor]
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.size > _MOST_WEIGHTS:
            raise ValueError(f"It describes {self.size:,} weights, and the limit is {_MOST_WEIGHTS:,}")

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())
