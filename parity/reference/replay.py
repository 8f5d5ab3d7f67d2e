"""The reference along an oracle's own tokens, in one prefill a batch.

That is far quicker than decoding, and enough to see what a change to the model does. It never judges an engine.
Short sequences can be packed end to end in rows, so that one pass over the weights serves them all.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from parity.reference import architecture
from parity.reference.edges import edges_of
from parity.reference.hf.decoding import why_no_graph
from parity.reference.patching import Edit, ModelChange, applied, on_input
from parity.reference.widening import Float32Accumulation
from parity.store.host.console import parts
from parity.store.records.edges import ROPE_SWITCH
from parity.store.records.oracle import Floats, Ints, Oracle

_BATCH_TOKENS = 1024
_PADDING = 1.15
_LONGEST_PACKED = 128
_NORMALIZED_AT_ONCE = 32
_NO_CHANGE = ModelChange()


@dataclass(frozen=True, slots=True)
class ForcedSequence:
    """A prompt and its output, without the last token. Its last positions predict the oracle's `lines`."""

    ids: list[int]
    lines: range


def sequence_of(
    oracle: Oracle, index: int, tokens: int | None = None, prompt_ids: list[int] | None = None
) -> ForcedSequence:
    """Return one prompt's sequence, optionally cut to `tokens` positions or with other `prompt_ids`."""
    prompt = oracle.golden.prompts[index]
    output, start = prompt.ids[:tokens], oracle.spans[index].start
    return ForcedSequence((prompt_ids or prompt.prompt_ids) + output[:-1], range(start, start + len(output)))


def select_sequences(
    sequences: Iterable[ForcedSequence], tokens: int, gain_by_line: Floats | None = None
) -> list[ForcedSequence]:
    """Choose at least one sequence, for the most gain within `tokens`. By default each line gains 1."""

    def rank(each: ForcedSequence) -> tuple[bool, float]:
        gain = len(each.lines) if gain_by_line is None else gain_by_line[each.lines].sum()
        return len(each.ids) > 2 * tokens, -gain / len(each.ids)

    chosen: list[ForcedSequence] = []
    for each in sorted(sequences, key=rank):
        if not chosen or sum(len(other.ids) for other in [*chosen, each]) <= tokens:
            chosen.append(each)
    return chosen


@dataclass(slots=True)
class ReplayBatch:
    """Sequences that are padded on the right, where a causal model needs no mask."""

    ids: Tensor
    judged: Tensor
    lines: Ints
    candidates: Tensor
    packing: dict[str, Tensor]
    """The positions and the mask, if a row holds several sequences."""
    layer_outputs: list[Any] = field(default_factory=list)


class Replay:
    """Runs a model over fixed sequences. Results have a row for each of `lines`, and a column for each candidate."""

    def __init__(
        self, model: Any, candidates: Ints, sequences: Sequence[ForcedSequence], *, packed: bool = False
    ) -> None:
        """With `packed`, all short sequences share one batch if the model allows. No change may then touch masks."""
        self.model, self._layers = model, architecture.layers(model)
        self._skippable = architecture.independent_layers(model)
        short = [each for each in sequences if len(each.ids) <= _LONGEST_PACKED] if packed else []
        short = short if len(short) > 1 and can_pack(model) else []
        switches = [edge.length for edge in edges_of(model.config) if edge.kind == ROPE_SWITCH]
        alone = [each for each in sequences if each not in short]
        groups = [[[each] for each in group] for group in _groups(alone, switches)]
        if short:
            groups.append([[short[index] for index in row] for row in pack([len(each.ids) for each in short])])
        self.batches = [self._batch(candidates, rows) for rows in groups]
        lines = np.concatenate([batch.lines for batch in self.batches])
        self._order = np.argsort(lines)
        self.lines: Ints = lines[self._order]
        self._unchanged: Floats | None = None

    def _batch(self, candidates: Ints, rows: list[list[ForcedSequence]]) -> ReplayBatch:
        device, lengths = self.model.device, [[len(each.ids) for each in row] for row in rows]
        width = max(map(sum, lengths))
        ids = [[token for each in row for token in each.ids] for row in rows]
        judged = torch.zeros(len(rows), width, dtype=torch.bool)
        for number, row in enumerate(rows):
            for each, end in zip(row, accumulate(lengths[number]), strict=True):
                judged[number, end - len(each.lines) : end] = True
        lines = np.array([line for row in rows for each in row for line in each.lines])
        return ReplayBatch(
            torch.tensor([row + row[-1:] * (width - len(row)) for row in ids], device=device),
            judged.to(device),
            lines,
            torch.tensor(candidates[lines], device=device).long(),
            packed_inputs(self.model, lengths, width) if any(row[1:] for row in rows) else {},
        )

    @torch.no_grad()
    def logprobs(self, change: ModelChange = _NO_CHANGE) -> Floats:
        """Return the candidates' log-probabilities with a change applied."""
        results = []
        for batch in parts(self.batches):
            logits = self.all_logits(batch, self._edits(batch, change))
            totals = torch.cat([rows.float().logsumexp(1, keepdim=True) for rows in logits.split(_NORMALIZED_AT_ONCE)])
            results.append(logits.gather(1, batch.candidates).float() - totals)
            del logits
        return self._joined(results)

    @torch.no_grad()
    def logits(self, change: ModelChange = _NO_CHANGE) -> Floats:
        """Return the candidates' logits with a change applied. This skips the rest of the vocabulary."""
        return self._joined([self.batch_logits(batch, self._edits(batch, change)) for batch in parts(self.batches)])

    def _edits(self, batch: ReplayBatch, change: ModelChange) -> list[Edit]:
        done = zip(self._layers[: min(change.first_layer, self._skippable)], batch.layer_outputs, strict=False)
        return [*change.edits, *((layer, "forward", partial(_known, output)) for layer, output in done)]

    @torch.no_grad()
    def unchanged(self) -> Floats:
        """Return the logits without a change, and keep each layer's output so that a change can start there."""
        if self._unchanged is None:
            results = []
            for batch in self.batches:
                kept = [(layer, "forward", partial(_kept, batch, layer.forward)) for layer in self._layers]
                results.append(self.batch_logits(batch, kept))
            self._unchanged = self._joined(results)
        return self._unchanged

    def effect(self, change: ModelChange) -> Floats:
        """Return how far a change moves the candidates' logits."""
        before = self.unchanged()
        return self.logits(change) - before

    def batch_logits(self, batch: ReplayBatch, edits: list[Edit]) -> Tensor:
        head = self.model.get_output_embeddings()
        return self._forward(batch, [*edits, (head, "forward", partial(_candidates_only, batch, head))])

    def all_logits(self, batch: ReplayBatch, edits: list[Edit]) -> Tensor:
        """Return the logits of the whole vocabulary, on the batch's lines."""
        return self._forward(batch, [*edits, on_input(self.model.get_output_embeddings(), partial(_judged, batch))])

    def _forward(self, batch: ReplayBatch, edits: list[Edit]) -> Tensor:
        with applied(edits), nullcontext() if self.model.dtype == torch.float32 else Float32Accumulation():
            logits: Tensor = self.model(input_ids=batch.ids, use_cache=False, **batch.packing).logits[0]
        return logits

    def _joined(self, results: list[Tensor]) -> Floats:
        return torch.cat(results).float().cpu().numpy().astype(np.float64)[self._order]


def _groups(sequences: Sequence[ForcedSequence], switches: list[int]) -> Iterator[list[ForcedSequence]]:
    """Yield sequences of about one length. RoPE changes its factors for a whole batch, so none spans a switch."""
    group: list[ForcedSequence] = []
    for each in sorted(sequences, key=lambda each: len(each.ids)):
        padded, real = len(each.ids) * (len(group) + 1), len(each.ids) + sum(len(other.ids) for other in group)
        switching = group and any(len(group[-1].ids) <= switch < len(each.ids) for switch in switches)
        if group and (padded > _BATCH_TOKENS or padded > _PADDING * real or switching):
            yield group
            group = []
        group.append(each)
    if group:
        yield group


def _judged(batch: ReplayBatch, states: Tensor) -> Tensor:
    return states[batch.judged][None]


def _candidates_only(batch: ReplayBatch, head: Any, states: Tensor) -> Tensor:
    logits: Tensor = torch.einsum("ph,pch->pc", states[batch.judged], head.weight[batch.candidates])
    return (logits if head.bias is None else logits + head.bias[batch.candidates])[None]


def _kept(batch: ReplayBatch, forward: Any, *arguments: Any, **named: Any) -> Any:
    batch.layer_outputs.append(forward(*arguments, **named))
    return batch.layer_outputs[-1]


def _known(output: Any, *arguments: Any, **named: Any) -> Any:
    return output


@torch.no_grad()
def can_pack(model: Any) -> bool:
    """Return whether a sequence gives the same logits behind another one in its row as it does alone."""
    if why_no_graph(model):  # the mask below would take the place of a window, and a recurrent state ignores it
        return False
    ids = torch.arange(6, device=model.device)[None]
    alone = model(input_ids=ids[:, 3:], use_cache=False).logits
    try:
        packed = model(input_ids=ids, use_cache=False, **packed_inputs(model, [[3, 3]], 6)).logits[:, 3:]
    except (ValueError, TypeError, RuntimeError):  # ALiBi is worked out from a mask with two axes
        return False
    return torch.allclose(packed, alone, rtol=0, atol=1e-4 * float(alone.abs().max()))


def pack(lengths: Sequence[int]) -> list[list[int]]:
    """Return the indices of the sequences in each row, for the width that leaves the least padding."""

    def first_fit(width: int) -> list[list[int]]:
        rows: list[list[int]] = []
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            if with_room := [row for row in rows if filled(row) + lengths[index] <= width]:
                with_room[0].append(index)
            else:
                rows.append([index])
        return rows

    def filled(row: list[int]) -> int:
        return sum(lengths[index] for index in row)

    tried = map(first_fit, range(max(lengths), 2 * max(lengths) + 1))
    return min(tried, key=lambda rows: len(rows) * max(map(filled, rows)))


def packed_inputs(model: Any, rows: list[list[int]], width: int) -> dict[str, Tensor]:
    """Return the positions and the mask for rows with sequences of these lengths. Each padding token stands alone."""
    counted = [[at for length in row for at in range(length)] + [0] * (width - sum(row)) for row in rows]
    positions, columns = torch.tensor(counted, device=model.device), torch.arange(width, device=model.device)
    distance = columns[:, None] - columns
    is_hidden = (distance < 0) | (distance > positions[:, :, None])
    mask = torch.zeros_like(is_hidden, dtype=model.dtype).masked_fill(is_hidden, torch.finfo(model.dtype).min)
    return {"position_ids": positions, "attention_mask": mask[:, None]}
