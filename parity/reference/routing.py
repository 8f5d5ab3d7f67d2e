"""Finding where a mixture of experts routes a token by a near tie, and what the other choice would do."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity.reference import architecture
from parity.reference.model import Reference
from parity.reference.patching import Edit, ModelChange, applied
from parity.reference.prefixes import SharedPrefix
from parity.reference.replay import ForcedSequence, Replay, select_sequences, sequence_of
from parity.store.host.console import note, parts, progress
from parity.store.records.oracle import Floats, Ints, Oracle, Ties

_NEAR = 5
"""Two scores are near a tie within this many standard deviations of the rounding error of their difference."""
_ROUNDING = {"bfloat16": 1.0, "float16": 2.0**-3, "float32": 2.0**-13}
"""Each dtype's error beside bfloat16's. Float32 has three bits of room, since its long sums are rounded too."""
_NOISIER_ENGINE, _LEAST_CHANCE = 1.5, 0.02
_PASSES = 4
"""Each pass flips the ties of every fourth token, so that the other three show what a flip does to later tokens."""
_FLIPS_PER_TOKEN = 2
"""With hundreds of experts in dozens of layers every token has many ties, and their flips are part of the noise."""
_NO_EFFECT = 1e-5
_SAMPLE_TOKENS, _TAIL_TOKENS = 400, 96
_Choice = tuple[Tensor, int]
"""The [token, expert] scores of one choice of experts, and how many are chosen."""
_Choose = Callable[[int, Tensor, int], Tensor]
"""Takes the number of a choice in the forward pass, its [token, expert] scores and k, and returns the scores to use."""


@dataclass(frozen=True, slots=True)
class _Batch:
    """Tokens that go through the model together, as [row, token]."""

    judged: Tensor
    lines: Ints
    logits: Callable[[list[Edit]], Tensor]
    """Gives the logits of the oracle's candidates on `lines`, with some edits applied."""
    after_flips: Callable[[], Tensor] | None = None
    """For the end of a long prompt, gives them after the float32 ties of all the tokens before have flipped."""


@dataclass(frozen=True, slots=True)
class _Pass:
    logits: Tensor
    margins: Tensor
    """[choice, row, token]: how far the last expert chosen is ahead of the next, in bfloat16's rounding errors."""


class _Router(TorchFunctionMode):
    """Sees every choice of experts, or of groups of them, since transformers makes each with `topk`."""

    def __init__(self, mixtures: list[Any], choose: _Choose) -> None:
        super().__init__()
        self._choose, self._tokens, self._count = choose, 0, 0
        self.edits: list[Edit] = [(each, "forward", partial(self._within, each.forward)) for each in mixtures]

    def _within(self, forward: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._tokens = (arguments[0] if arguments else named["hidden_states"]).shape[:-1].numel()
        with self:
            return forward(*arguments, **named)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in (torch.topk, Tensor.topk):
            scores, k = args[0], args[1] if args[1:] else kwargs["k"]
            if scores.shape[:-1].numel() == self._tokens and k < scores.shape[-1]:
                self._count += 1
                args = (self._choose(self._count - 1, scores.flatten(0, -2), k).view_as(scores), *args[1:])
        return func(*args, **kwargs)


def _mixtures(model: Any) -> list[Any]:
    return [each for layer in architecture.layers(model) for each in layer.modules() if hasattr(each, "experts")]


def fixed_routing(replay: Replay) -> Callable[[ModelChange], ModelChange]:
    """Return a function that makes a change keep each token of a replay with the experts that it has without it.

    A small change flips the same near ties as rounding does. With those in its effect, noise would resemble it.
    """
    chosen: dict[Any, list[Tensor]] = {mixture: [] for mixture in _mixtures(replay.model)}

    def keep(mixture: Any, number: int, scores: Tensor, k: int) -> Tensor:
        chosen[mixture].append(scores.topk(k).indices)
        return scores

    def repeat(mixture: Any, number: int, scores: Tensor, k: int) -> Tensor:
        experts = chosen[mixture][number]
        return torch.full_like(scores, -torch.inf).scatter(1, experts, scores.gather(1, experts))

    def routed(choose: Callable[..., Tensor], change: ModelChange) -> ModelChange:
        with applied(change.edits):  # the change may have a `forward` of its own for a mixture
            edits = [edit for mixture in chosen for edit in _Router([mixture], partial(choose, mixture)).edits]
        return replace(change, edits=change.edits + edits)

    if chosen:
        replay.logits(routed(keep, ModelChange()))
    return partial(routed, repeat)


@torch.no_grad()
def find_ties(reference: Reference, oracle: Oracle, dtypes: Collection[str]) -> dict[str, Ties]:
    """Return the near ties in each dtype that has any."""
    model = reference.model
    sequences = [sequence_of(oracle, index) for index in range(len(oracle.spans))]
    errors = _sampled_errors(reference, oracle, sequences)
    if not len(errors):
        note("warning: parity cannot see how this model chooses its experts, so it allows for no near tie.")
        return {}
    found = {dtype: np.zeros((3, len(oracle.top_ids))) for dtype in dtypes}
    for batch in progress(list(_batches(reference, oracle, sequences, errors)), "finding near ties: batch"):
        plain = _run(model, batch, errors)
        for dtype in dtypes:
            if plain.margins.min() < _NEAR * _ROUNDING[dtype]:
                found[dtype][:, batch.lines] = _effects(model, batch, errors, plain, _ROUNDING[dtype])
        # In 16 bits so many distant tokens flip that the noise includes them. In float32 there may be just one.
        if batch.after_flips and "float32" in found:
            moved = (batch.after_flips() - plain.logits).std(1).cpu().numpy()
            found["float32"][2, batch.lines] += moved * (moved > _NO_EFFECT)
    return {dtype: Ties(*arrays) for dtype, arrays in found.items() if arrays.any()}


def _effects(model: Any, batch: _Batch, errors: Tensor, plain: _Pass, rounding: float) -> Floats:
    """Return the three arrays of `Ties` for a batch's lines."""
    turns = torch.arange(batch.judged.shape[1], device=errors.device).expand_as(batch.judged) % _PASSES
    passes = [_run(model, batch, errors, (turns == turn).flatten(), _NEAR * rounding) for turn in parts(range(_PASSES))]
    moved = torch.stack([(each.logits - plain.logits).std(1) for each in passes]).nan_to_num()
    is_near = torch.stack([each.margins.amin(0) for each in (plain, *passes)]) < _NEAR * rounding
    is_own = torch.stack([(is_near[1 + turn] & (turns == turn))[batch.judged] for turn in range(_PASSES)])
    # An earlier token's flip can bring a later token to a tie that it did not have.
    is_tie = is_near.any(0)
    chances = 1 - torch.special.ndtr(plain.margins / (_NOISIER_ENGINE * rounding)).prod(0)
    chances = (chances.clamp(min=_LEAST_CHANCE) * is_tie)[batch.judged]
    # A token's own flip hides those of the earlier tokens of its pass, so its neighbours' effects count for it too.
    later = torch.zeros_like(batch.judged, dtype=moved.dtype).masked_scatter(batch.judged, (moved * ~is_own).amax(0))
    later = torch.nn.functional.max_pool1d(later, 3, stride=1, padding=1)[batch.judged]
    return torch.stack([chances, (moved * is_own).amax(0), later]).cpu().numpy()


def _run(model: Any, batch: _Batch, errors: Tensor, flipping: Tensor | None = None, near: float = 0) -> _Pass:
    """Run a batch, in which the `flipping` tokens take the next expert wherever the margin is under `near`."""
    margins: list[Tensor] = []
    left = None if flipping is None else _FLIPS_PER_TOKEN * flipping

    def choose(number: int, scores: Tensor, k: int) -> Tensor:
        margins.append(_margins(scores, k) / errors[number])
        if left is None:
            return scores
        is_flipped = (margins[-1] < near) & (left > 0)
        left[is_flipped] -= 1
        return _flipped(scores, k, is_flipped)

    logits = batch.logits(_Router(_mixtures(model), choose).edits)
    return _Pass(logits.float(), torch.stack(margins).view(-1, *batch.judged.shape))


def _margins(scores: Tensor, k: int) -> Tensor:
    values = _levelled(scores).topk(k + 1).values
    return (values[:, -2] - values[:, -1]).nan_to_num(torch.inf)


def _flipped(scores: Tensor, k: int, tokens: Tensor) -> Tensor:
    """Return scores by which some tokens take the next expert in place of their last."""
    return torch.where(tokens[:, None], scores.scatter(1, scores.topk(k).indices[:, -1:], -torch.inf), scores)


def _levelled(scores: Tensor) -> Tensor:
    """Return probabilities as logarithms, whose errors do not grow with their size, and other scores unchanged."""
    scores = scores.float()
    return scores.log() if scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01 else scores


def _sampled_errors(reference: Reference, oracle: Oracle, sequences: list[ForcedSequence]) -> Tensor:
    """Return bfloat16's `margin_errors`, from a sample of the sequences."""
    model, chosen = reference.model, select_sequences(sequences, _SAMPLE_TOKENS)
    replay = Replay(model, oracle.top_ids, [ForcedSequence(each.ids[:_SAMPLE_TOKENS], range(1)) for each in chosen])

    def scores_by_choice() -> list[_Choice]:
        passes = []
        for batch in replay.batches:
            with noting_choices(model) as choices:
                replay.batch_logits(batch, [])
            passes.append(choices)
        return [(torch.cat([scores for scores, _ in calls]), calls[0][1]) for calls in zip(*passes, strict=True)]

    exact = scores_by_choice()
    with reference.computing_in("bfloat16"):
        return margin_errors(exact, scores_by_choice()).to(model.device)


@contextmanager
def noting_choices(model: Any) -> Iterator[list[_Choice]]:
    """Yield a list that fills with each choice of experts that the model makes."""
    choices: list[_Choice] = []

    def keep(number: int, scores: Tensor, k: int) -> Tensor:
        choices.append((_levelled(scores).clone(), k))
        return scores

    with applied(_Router(_mixtures(model), keep).edits):
        yield choices


def margin_errors(exact: list[_Choice], rounded: list[_Choice]) -> Tensor:
    """Return, for each choice in a forward pass, the standard deviation of rounding's error in its margin."""
    errors = []
    for (scores, k), (others, _) in zip(exact, rounded, strict=True):
        moved = (others - scores).gather(1, scores.topk(k + 1).indices[:, -2:]).diff().abs()
        # A quantile leaves out the tokens that an earlier layer has already sent to another expert.
        errors.append(float(moved.where(moved.isfinite(), torch.nan).nanquantile(0.8)) / 1.28)
    return torch.tensor(errors)


def flipping_ties(model: Any, errors: Tensor, rounding: float) -> list[Edit]:
    """Return the edits by which every token takes the next expert at a near tie. `rounding` multiplies `errors`."""

    def flip(number: int, scores: Tensor, k: int) -> Tensor:
        return _flipped(scores, k, _margins(scores, k) < _NEAR * rounding * errors[number % len(errors)])

    return _Router(_mixtures(model), flip).edits


def flipping_closest(model: Any, share: float) -> list[Edit]:
    """Return the edits by which the tokens nearest to a tie, as a share of each choice, take the next expert."""

    def flip(_: int, scores: Tensor, k: int) -> Tensor:
        margins = _margins(scores, k)
        return _flipped(scores, k, margins <= margins.quantile(share, interpolation="lower"))

    return _Router(_mixtures(model), flip).edits


def _batches(reference: Reference, oracle: Oracle, sequences: list[ForcedSequence], errors: Tensor) -> Iterator[_Batch]:
    """Of a long prompt only the last tokens are in a batch, and the rest are prefilled."""
    model = reference.model
    long = [each for each in sequences if len(each.ids) - len(each.lines) > 2 * _TAIL_TOKENS]
    long = long if long and reference.prefills_in_parts else []
    if whole := [each for each in sequences if each not in long]:
        replay = Replay(model, oracle.top_ids, whole)
        yield from (_Batch(each.judged, each.lines, partial(replay.batch_logits, each)) for each in replay.batches)

    plain, flipped = SharedPrefix(model), SharedPrefix(model)
    flipping = flipping_ties(model, errors, _ROUNDING["float32"])

    def tail_logits(sequence: ForcedSequence, shared: SharedPrefix, before: list[Edit], edits: list[Edit]) -> Tensor:
        cut = -len(sequence.lines) - _TAIL_TOKENS
        with applied(before):
            stepper = shared.stepper(sequence.ids[:cut])
        with applied(edits):
            logits = stepper.extend(torch.tensor([sequence.ids[cut:]], device=model.device), len(sequence.lines))[0]
        return logits.gather(1, torch.tensor(oracle.top_ids[sequence.lines], device=model.device).long())

    for each in sorted(long, key=lambda each: each.ids[: -len(each.lines)]):
        judged = torch.arange(_TAIL_TOKENS + len(each.lines), device=model.device)[None] >= _TAIL_TOKENS
        logits, after_flips = partial(tail_logits, each, plain, []), partial(tail_logits, each, flipped, flipping, [])
        yield _Batch(judged, np.array(each.lines), logits, after_flips)
