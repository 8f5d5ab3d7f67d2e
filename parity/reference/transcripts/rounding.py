"""Measuring how far rounding moves the reference along replies, as more and more of them are scored."""

import math

import numpy as np

from parity.errors import CannotRun
from parity.judge.constants import ERROR_WIDTH, FLOAT16_SUM, FLOAT32_DRIFT, LOUDEST, UNSURE_CONTEXT
from parity.judge.noise import drift_of
from parity.judge.replies.scored import Rounding
from parity.reference import architecture
from parity.reference.dequantized.capture import engine_rounding
from parity.reference.model import Reference
from parity.reference.patching import Edit, applied
from parity.reference.routing import flipping_closest
from parity.reference.scoring import Text
from parity.reference.transcripts.passes import LogitTable, gathered, logits_along
from parity.store.records.golden import TOP_K
from parity.store.records.row import Target

_LEAST_POSITIONS, _MOST_POSITIONS, _POSITIONS_OF_ONE = 192, 4096, 64
_SHARE_OF_WORK = 0.03
_FLIPPED = 0.02
"""Where experts seldom tie, a sample may hold no flip. So this share of the choices is flipped to see what one does."""
_FINER_THAN_BFLOAT16 = {"bfloat16": 1, "float16": 8, "float32": 256}
"""Float16 has three more bits. Float32 has sixteen, and long sums use up some of them."""


class RoundingMeter:
    """Runs the reference in bfloat16 along a few of the replies, and rounds whatever else the target does."""

    dtype = "bfloat16"

    def __init__(self, reference: Reference, target: Target) -> None:
        self._reference, self._target = reference, target
        self._edits = engine_rounding(reference, target)[1]
        # A mixture may send a token to another expert in any dtype. A finer one only does so less often.
        self._is_mixture = bool(architecture.blocks(reference.model, "experts"))
        self._finer = 1 if self._edits or self._is_mixture else _FINER_THAN_BFLOAT16[target.dtype]
        self._sizes: list[float] = []
        self._tokens_to_spend = self._of_flip = 0.0

    def measure(self, texts: list[Text], tables: list[LogitTable]) -> None:
        """Take in some replies that have been scored, and run as many again as the noise is still worth."""
        self._tokens_to_spend += _SHARE_OF_WORK * sum(len(prompt) + len(ids) for prompt, ids in texts)
        chosen, positions = [], len(self._sizes)
        for number in sorted(range(len(texts)), key=lambda each: len(texts[each][0]) // 128):
            prompt, ids = texts[number][0], texts[number][1][:_POSITIONS_OF_ONE]
            cost = len(prompt) + len(ids)
            is_needed = not positions or (positions < _LEAST_POSITIONS and cost < 1024)
            if is_needed or (positions < _MOST_POSITIONS and cost <= self._tokens_to_spend):
                chosen.append(((prompt, ids), tables[number]))
                self._tokens_to_spend, positions = self._tokens_to_spend - cost, positions + len(ids)
        if not chosen:
            return
        top_ids = np.concatenate([table.top_ids[: len(ids), :TOP_K] for (_, ids), table in chosen])
        exact = np.concatenate([table.logits[: len(ids), : top_ids.shape[1]] for (_, ids), table in chosen])

        def sizes_with(edits: list[Edit]) -> list[float]:
            with applied(edits):
                logits = logits_along(self._reference.model, [text for text, _ in chosen], in_parts=False)
                errors = gathered(logits, top_ids) - exact
            if not np.isfinite(errors).all():
                raise CannotRun("the reference overflows when it rounds as this engine does, so its noise is unknown.")
            return list(errors.std(axis=1, ddof=1).tolist())

        with self._reference.computing_in(self.dtype) as model:
            self._sizes += sizes_with(self._edits(model) if self._edits else [])
        if self._is_mixture and not self._of_flip:
            self._of_flip = float(np.quantile(sizes_with(flipping_closest(model, _FLIPPED)), 1 - _FLIPPED / 2))

    @property
    def level(self) -> float:
        """The noise in nats, where the prompt is short."""
        return max(LOUDEST * drift_of(np.array(self._sizes)) / self._finer, FLOAT32_DRIFT)

    def along(self, text: Text, *, is_unsure: bool) -> Rounding:
        """Return the rounding to expect along a reply, whose context may not be known exactly."""
        sizes, lengths = np.array(self._sizes), len(text[0]) + np.arange(len(text[1]))
        level = np.full(len(lengths), self.level)
        if self._target.dtype == "float16" and self._target.sums_in_float16:
            of_float16 = self.level * self._finer / _FINER_THAN_BFLOAT16["float16"]
            level = np.maximum(level, of_float16 * np.clip(lengths / FLOAT16_SUM[0], 1, FLOAT16_SUM[1]))
        # Of n normal values, the largest lies less than sqrt(2 ln n) standard deviations out.
        largest = max(sizes.max(), self._of_flip) / (drift_of(sizes) or 1)
        width = 1.25 * math.log(max(largest, 1)) / math.sqrt(2 * math.log(len(sizes) + 8))
        return Rounding(np.maximum(level, UNSURE_CONTEXT * is_unsure), max(ERROR_WIDTH, width))
