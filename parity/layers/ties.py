"""Finding where rounding could make a router choose another expert, and making it do so."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_STANDARD_DEVIATIONS = 6
_MEDIAN_TO_STD = 1.48
_ROUNDING = 2.0**-9


class TopKChoices(TorchFunctionMode):
    """Notes the scores of every `topk`. Where `ties` says so, it takes the runner-up in place of the last choice."""

    def __init__(self, ties: list[Tensor] | None = None) -> None:
        super().__init__()
        self.calls: list[tuple[Tensor, int]] = []
        self._ties = ties

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not args:
            return result
        scores, chosen = args[0], result.values.shape[-1]
        if not 0 < chosen < scores.shape[-1]:
            return result
        self.calls.append((scores.to(torch.float32, copy=True), chosen))
        if self._ties is None:
            return result
        best = scores.topk(chosen + 1).indices
        best[..., -2] = best[..., -1].where(self._ties[len(self.calls) - 1], best[..., -2])
        return torch.return_types.topk((scores.gather(-1, best[..., :-1]), best[..., :-1]))


def near_ties(exact: TopKChoices, rounded: TopKChoices, coarseness: float) -> list[Tensor]:
    """Return, for each choice, whether its last winner is within noise of the runner-up.

    The noise is what bfloat16 does to those two scores, times `coarseness`.
    """
    ties = []
    for (scores, chosen), (rough, _) in zip(exact.calls, rounded.calls, strict=True):
        best = scores.topk(chosen + 1)
        pair = best.values[..., -2:]
        moved = (rough.gather(-1, best.indices[..., -2:]) - pair).abs()
        relative = (_MEDIAN_TO_STD * (moved / pair.abs()).nanmedian()).nan_to_num(0).clamp(min=_ROUNDING)
        noise = (relative * pair[..., 0].abs()).maximum(_MEDIAN_TO_STD * moved.nanmedian())
        ties.append(pair[..., 0] - pair[..., 1] < _STANDARD_DEVIATIONS * coarseness * noise)
    return ties
