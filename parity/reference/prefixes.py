"""Prefilling once what several long prompts have in common."""

import copy
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from parity.reference.hf.decoding import PART_TOKENS, Stepper, why_no_graph
from parity.reference.hf.placement import BATCH_TOKENS
from parity.reference.replay import ForcedSequence
from parity.reference.widening import Float32Accumulation
from parity.store.records.oracle import Floats, Ints

_SHORTEST_SHARED = 256


def sequences_to_cache(sequences: Sequence[ForcedSequence]) -> list[ForcedSequence]:
    """Return the sequences that begin like another or are too long for one pass, each after those that it extends."""

    def beginning(each: ForcedSequence) -> tuple[int, ...]:
        return tuple(each.ids[:_SHORTEST_SHARED])

    def prompt(each: ForcedSequence) -> list[int]:
        return each.ids[: -len(each.lines)]

    long = [each for each in sequences if len(prompt(each)) >= _SHORTEST_SHARED]
    counts = Counter(map(beginning, long))
    return sorted((each for each in long if counts[beginning(each)] > 1 or len(each.ids) > BATCH_TOKENS), key=prompt)


class SharedPrefix:
    """Keeps the cache of the latest prefix, and extends it for a longer one. The model must not change meanwhile."""

    def __init__(self, model: Any, prompts: Sequence[list[int]] | None = None, part: int = PART_TOKENS) -> None:
        """If the `prompts` are known, a cache is kept only for a prefix that several of them have.

        A prefix is fed `part` tokens at a time.
        """
        self._model, self._prompts, self._part = model, prompts, part
        self._ids: list[int] = []
        self._cache: Any = None
        # A cache of full attention can be cut back to the prefix after use, which spares a second copy of it.
        self._can_crop = not why_no_graph(model)

    def forget(self) -> None:
        self._ids, self._cache = [], None

    def stepper(self, prefix: list[int]) -> Stepper:
        """Return a stepper that has been fed `prefix`. It may be used until the next one is asked for."""
        if prefix[: len(self._ids)] != self._ids:
            self.forget()
        if self._can_crop and self._ids and (surplus := self._cache.get_seq_length() - len(self._ids)):
            self._cache.crop(-surplus)
        stepper = Stepper(self._model, self._row([1] * len(self._ids)), 0)
        stepper.cache, start, self._ids, self._cache = self._cache, len(self._ids), [], None
        for at in range(start, len(prefix), self._part):
            stepper.extend(self._row(prefix[at : at + self._part]))
        if self._prompts is None or sum(each[: len(prefix)] == prefix for each in self._prompts) > 1:
            self._ids, self._cache = prefix, stepper.cache if self._can_crop else copy.deepcopy(stepper.cache)
        return stepper

    def logprobs(self, sequence: ForcedSequence, candidates: Ints) -> Floats:
        """Return the log-probabilities of the candidates on a sequence's lines, as a replay does."""
        count = len(sequence.lines)
        with nullcontext() if self._model.dtype == torch.float32 else Float32Accumulation():
            logits = self.stepper(sequence.ids[:-count]).extend(self._row(sequence.ids[-count:]), count)[0]
        wanted = torch.tensor(candidates[sequence.lines], device=logits.device).long()
        return logits.float().log_softmax(1).gather(1, wanted).cpu().numpy()

    def _row(self, values: Sequence[int]) -> Tensor:
        return torch.tensor([values], dtype=torch.long, device=self._model.device)


class SharingStepper(Stepper):
    """Starts one prompt from a shared prefix. Its parts end where they would alone, so sharing changes no result."""

    def __init__(self, shared: SharedPrefix, model: Any, mask: Tensor, steps: int) -> None:
        super().__init__(model, mask, steps)
        self._shared = shared

    def prefill(self, ids: Tensor, positions: Tensor) -> Tensor:
        cut = (ids.shape[1] - 1) // PART_TOKENS * PART_TOKENS
        self.cache = self._shared.stepper(ids[0, :cut].tolist()).cache
        return super().prefill(ids[:, cut:], positions[:, cut:])
