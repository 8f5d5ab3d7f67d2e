"""What the reference makes of the text that an engine wrote. With these in its receipt, judging needs no model."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from parity.store.records.oracle import Floats, Ints
from parity.store.records.receipt import StoredScores


@dataclass(frozen=True)
class Scores:
    """Arrays have a line for each token of `texts`, in the order of the prompts, and a column for each candidate."""

    texts: dict[int, list[int]]
    """The IDs that the engine generated, by the prompt's index in the oracle."""
    top_ids: Ints
    """The reference's best tokens, best first. If the engine chose none of them, its token replaces the last."""
    top_logits: Floats
    """Their logits in float32, less that of the best."""
    errors: Floats
    """How far running the reference in bfloat16 moves those logits. It shows which positions are noisy."""
    slopes: dict[str, Floats]
    """By the name of a known fault, how far a relative change of 100% moves them."""

    def stored(self) -> StoredScores:
        logits, errors, *slopes = (
            each.astype("<f4").tobytes() for each in (self.top_logits, self.errors, *self.slopes.values())
        )
        top_ids, named = self.top_ids.astype("<i4").tobytes(), dict(zip(self.slopes, slopes, strict=True))
        return StoredScores(self.texts, self.top_ids.shape[1], top_ids, logits, errors, named)

    @classmethod
    def restored(cls, stored: StoredScores) -> Self:
        def floats(data: bytes) -> Floats:
            return np.frombuffer(data, "<f4").reshape(-1, stored.top_k).astype(np.float64)

        top_ids = np.frombuffer(stored.top_ids, "<i4").reshape(-1, stored.top_k)
        slopes = {name: floats(data) for name, data in sorted(stored.slopes.items())}
        return cls(
            dict(sorted(stored.texts.items())), top_ids, floats(stored.top_logits), floats(stored.errors), slopes
        )
