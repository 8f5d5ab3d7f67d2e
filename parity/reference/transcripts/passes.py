"""One pass of the reference over prompts and replies, and its logits in a form that is small enough to keep."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity.judge.replies.scored import GROUPS, GROUPS_PER_ROOT, SINGLES
from parity.reference.hf.decoding import PART_TOKENS
from parity.reference.images.passes import IdsWithImages
from parity.reference.prefixes import SharedPrefix
from parity.reference.replay import Replay
from parity.reference.scoring import Text, forced
from parity.reference.widening import Float32Accumulation
from parity.store.records.changes import first_difference
from parity.store.records.oracle import Floats, Ints

_LEAST_SHARED, _SHARED_STEP = 128, 32
_LONGEST_WHOLE = 2048
_PREFIX_PART = 4608
"""Fused attention is quickest on a part that has no cache before it, and its memory grows only with the length."""
_CPU_ROWS = 16
"""So many rows of logits stay in a CPU's cache while they are sorted into groups."""


class LogitTable(NamedTuple):
    """The fields of the same names in a `ScoredReply`, and the logits of the tokens that were asked for."""

    top_ids: Ints
    logits: Floats
    sizes: Floats
    chosen: Ints
    wanted: Floats


def logits_along(model: Any, texts: Sequence[Text], *, in_parts: bool) -> Iterator[tuple[Ints, Tensor]]:
    """Yield the logits that predict the texts' tokens, each time with their lines among all tokens end to end.

    With `in_parts`, prompts that begin alike share that prefill, and long texts go through a cache.
    """
    sequences = forced(texts)
    of_text = []
    for (prompt_ids, ids), each in zip(texts, sequences, strict=True):
        if isinstance(prompt_ids, IdsWithImages):
            yield np.array(each.lines), prompt_ids.images.logits(model, prompt_ids, ids)
        else:
            of_text.append(each)
    is_eager = model.config._attn_implementation == "eager"
    ordered = sorted(of_text, key=lambda each: each.ids)
    common = [0, *(first_difference(one.ids, other.ids) for one, other in pairwise(ordered)), 0]
    whole, shared = [], SharedPrefix(model, part=PART_TOKENS if is_eager else _PREFIX_PART)
    for number, each in enumerate(ordered):
        prompt = len(each.ids) - len(each.lines)
        prefix = min(max(common[number : number + 2]), prompt) // _SHARED_STEP * _SHARED_STEP
        if not in_parts or (
            prefix < _LEAST_SHARED and len(each.ids) <= _LONGEST_WHOLE and len(each.lines) <= PART_TOKENS
        ):
            whole.append(each)
            continue
        for start in range(prefix, len(each.ids), PART_TOKENS):
            end = min(start + PART_TOKENS, len(each.ids))
            lines = each.lines[max(start - prompt, 0) : max(end - prompt, 0)]
            with torch.no_grad(), nullcontext() if model.dtype == torch.float32 else Float32Accumulation():
                if start == prefix:
                    stepper = shared.stepper(each.ids[:prefix])
                logits = stepper.extend(torch.tensor([each.ids[start:end]], device=model.device), max(len(lines), 1))
            if lines:
                yield np.array(lines), logits[0]
    if whole:
        replay = Replay(model, np.zeros((sequences[-1].lines.stop, 0), int), whole)
        for batch in replay.batches:
            with torch.no_grad():
                logits = replay.all_logits(batch, [])
            yield batch.lines, logits


def gathered(logits: Iterator[tuple[Ints, Tensor]], wanted: Ints) -> Floats:
    """Return the logits of the `wanted` tokens, which has a row for each line."""
    found = np.zeros(wanted.shape)
    for lines, rows in logits:
        found[lines] = rows.gather(1, torch.tensor(wanted[lines], device=rows.device).long()).float().cpu().numpy()
    return found


def tabulated(logits: Iterator[tuple[Ints, Tensor]], wanted: Ints) -> LogitTable:
    """Return each line's best tokens and groups. The first `wanted` token of a line is the one that was chosen."""
    order: list[Ints] = []
    parts: list[tuple[Tensor, ...]] = []
    for lines, rows in logits:
        tokens = torch.tensor(wanted[lines], device=rows.device).long()
        size = _CPU_ROWS if rows.is_cpu else len(rows)
        order.append(lines)
        parts += map(_table, rows.split(size), tokens.split(size))
    back = np.argsort(np.concatenate(order))
    return LogitTable(*(torch.cat(column).cpu().numpy()[back] for column in zip(*parts, strict=True)))


@torch.inference_mode()
def _table(rows: Tensor, wanted: Tensor) -> tuple[Tensor, ...]:
    rows = rows.float().clamp(min=-1e4)  # some models forbid a token with an infinite logit
    best, top_ids = rows.topk(min(SINGLES, rows.shape[1]))
    depths = (best[:, -1:] - rows).clamp_(min=0)
    groups = depths.sqrt().mul_(GROUPS_PER_ROOT).clamp_(max=GROUPS - 1).long().scatter_(1, top_ids, GROUPS)
    sizes, sums = rows.new_zeros(2, len(rows), GROUPS + 1)
    sizes = sizes.scatter_add_(1, groups, rows.new_ones(()).expand_as(rows))[:, :GROUPS]
    sums = sums.scatter_add_(1, groups, depths)[:, :GROUPS]
    centres = ((torch.arange(GROUPS, device=rows.device) + 0.5) / GROUPS_PER_ROOT) ** 2
    logits = torch.cat([best, best[:, -1:] - torch.where(sizes > 0, sums / sizes, centres)], 1)
    is_single = top_ids == wanted[:, :1]
    in_group = top_ids.shape[1] + groups.gather(1, wanted[:, :1])[:, 0]
    chosen = torch.where(is_single.any(1), is_single.int().argmax(1), in_group)
    sizes = torch.cat([torch.ones_like(best), sizes], 1)
    return top_ids, logits.double(), sizes.double(), chosen, rows.gather(1, wanted).double()
