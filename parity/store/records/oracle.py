"""An oracle with its arrays, ready for judging."""

from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.store.records.golden import Golden

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]

QUANTIZED = "quantized"
"""In place of a dtype, the key of the noise of a target that quantizes its activations or its KV cache."""


@dataclass(frozen=True)
class Fingerprints:
    """How the oracle's top log-probabilities move when the reference is changed in one known way."""

    names: list[str]
    positions: Ints
    """Which of the oracle's positions they cover, in order."""
    slopes: Floats
    """[fingerprint, position, candidate]: nats for each unit of relative change, or for RoPE theta of its logarithm."""


@dataclass(frozen=True)
class Ties:
    """Where rounding in one dtype can send a token to another expert. Each array has a value for each position."""

    chances: Floats
    """The chance that this position's own token goes to another expert. Zero if its routing is clear."""
    own: Floats
    """How far that moves the position's log-probabilities against each other, in nats."""
    earlier: Floats
    """How far they move when earlier tokens go to other experts."""


@dataclass(frozen=True)
class Oracle:
    """Arrays have a line for each generated position, with the prompts end to end. They are empty for IDs only."""

    golden: Golden
    top_ids: Ints = field(default_factory=lambda: np.zeros((0, 0), np.int32))
    top_logprobs: Floats = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    candidate_texts: dict[int, str] = field(default_factory=dict)
    noise: dict[str, Floats] = field(default_factory=dict)
    """By dtype, [run, position, candidate]: the reference's own errors. NaN where a run skipped or overflowed."""
    fingerprints: Fingerprints | None = None
    ties: dict[str, Ties] = field(default_factory=dict)
    """By dtype, for a mixture of experts."""

    @property
    def has_floats(self) -> bool:
        return bool(self.top_ids.size)

    @cached_property
    def spans(self) -> list[slice]:
        """Each prompt's lines in the arrays."""
        ends = list(accumulate(len(prompt.output) for prompt in self.golden.prompts))
        return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]

    @cached_property
    def texts(self) -> dict[int, str]:
        outputs = {token: text for prompt in self.golden.prompts for token, text in prompt.output if text is not None}
        return outputs | self.golden.texts | self.candidate_texts
