"""Running the reference once, noting its hidden states and putting the engine's in their place."""

import math
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from parity.errors import BadInput
from parity.explain.layers.points import Point

States = dict[Point, Tensor]
"""By point, in the order in which they are reached, with a row for each token."""


@torch.no_grad()
def run_pass(
    model: Any, ids: list[int], points: Collection[Point], fed: States, last_only: Collection[Point] = ()
) -> States:
    """Return what the model computes at each point that it reaches.

    Wherever `fed` has a tensor, the model goes on from that tensor, so that no error is carried past it.
    """
    found: States = {}

    def visit(point: Point, value: Any) -> None:
        if point in found or (states := _by_token(value, len(ids))) is None:
            return
        rows = states.reshape(len(states), -1)
        found[point] = (rows[-1:] if point in last_only else rows).to("cpu", torch.float32, copy=True)
        if point in fed:
            # This is done in place, because the layer may hold the same tensor as its residual stream.
            own = states[-len(fed[point]) :]
            theirs = fed[point].to(own).view(own.shape)
            own.copy_(theirs.where(theirs.isfinite(), own))

    def before(point: Point, _: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> None:
        visit(point, arguments[0] if arguments else named.get("hidden_states", next(iter(named.values()), None)))

    def after(point: Point, _: Any, arguments: Any, output: Any) -> None:
        visit(point, output[0] if isinstance(output, tuple | dict) else output)

    needs_all_logits = any(point.stage == "logits" and point not in last_only for point in points)
    with ExitStack() as hooks:
        if not needs_all_logits:  # with `logits_to_keep`, Gemma 4 would also leave tokens out of its last layers
            head = model.get_output_embeddings()
            hooks.enter_context(head.register_forward_pre_hook(lambda _, arguments: (arguments[0][..., -1:, :],)))
        for point in points:
            if point.side == "input":
                hooks.enter_context(point.module.register_forward_pre_hook(partial(before, point), with_kwargs=True))
            else:
                hooks.enter_context(point.module.register_forward_hook(partial(after, point)))
        model(input_ids=torch.tensor([ids], device=model.device), use_cache=False)
    return found


def _by_token(value: Any, tokens: int) -> Tensor | None:
    """Return a view of a tensor with its axis of tokens first, or None if it has no such axis."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or value.ndim < 2:
        return None
    if value.numel() == value.shape[-1]:  # the last token alone
        return value.view(1, -1)
    # Tokens follow the batch, or the heads after it. A mixture of experts drops the batch.
    axes = (1, 2) if value.shape[0] == 1 else (0,) if value.ndim == 2 else (2, 0)
    return next((value.movedim(axis, 0) for axis in axes if axis < value.ndim and value.shape[axis] == tokens), None)


def as_rows(tensor: Tensor, name: str, tokens: int, width: int) -> Tensor:
    """Return an engine's tensor with a row for each token, or with the last token's alone."""
    shape = [size for size in tensor.shape if size != 1]
    if shape == [width, tokens] and width != tokens:
        return tensor.reshape(shape).T.float().contiguous()
    count = tensor.numel() // width
    is_flat = len(shape) == 1 and tensor.numel() == count * width
    if not is_flat and width not in (math.prod(shape[axis:]) for axis in range(len(shape) + 1)):
        raise BadInput(
            f"the tensor '{name}' has the shape {list(tensor.shape)}, where the reference has {width:,} values for "
            "each token. Check the map, and put the axis of tokens before that of heads."
        )
    if count not in (1, tokens):
        likely = "Does only one side add a BOS token? " if abs(count - tokens) == 1 else ""
        raise BadInput(
            f"the tensor '{name}' has the shape {list(tensor.shape)}, which is {count:,} tokens, and the prompt has "
            f"{tokens:,}. {likely}Save one prompt's tokens, either all or only the last, and give its IDs with --ids."
        )
    return tensor.reshape(count, width).float()
