"""The points in a model at which hidden states can be compared, and a pass that notes or replaces them there."""

import math
import re
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from parity.errors import BadInput
from parity.reference import architecture

_FINAL_NORMS = ("norm", "final_layer_norm", "final_layernorm", "final_norm", "ln_f", "norm_f", "embedding_norm")
_NORMS_BEFORE_MLP = ("pre_feedforward_layernorm", "pre_ff_layernorm", "pre_mlp_layernorm", "ffn_norm", "ln_2")


@dataclass(frozen=True, slots=True)
class Point:
    """The input or the output of one module."""

    name: str
    module: Any
    side: Literal["input", "output"]
    stage: str
    """The layer that it belongs to, or else `embeddings`, `norm` or `logits`."""
    is_residual: bool = False
    """Whether it is the residual stream, which holds all that later layers know of a token."""
    part: str | None = None
    """The block, or the part outside the layers, whose output it is."""
    inside: str | None = None
    """The block that its module is a piece of."""


class Points:
    """A model's points. `usual` are those that every porter's engine has, and any module's path names another."""

    def __init__(self, model: Any) -> None:
        self._model, self._layers = model, architecture.layers(model)
        if not self._layers:
            raise BadInput(f"parity cannot find the layers of a {type(model).__name__}, so it cannot compare them.")
        self._blocks = architecture.blocks(model)
        self.usual = [Point("embeddings", self._layers[0], "input", "embeddings", is_residual=True, part="embeddings")]
        for number in range(len(self._layers)):
            self.usual += self._of_layer(number)
        if (norm := architecture.child(model.get_decoder(), _FINAL_NORMS)) is not None:
            self.usual.append(Point("norm", norm, "output", "norm", is_residual=True, part="norm"))
        self.usual.append(Point("logits", model, "output", "logits", part="logits"))
        self._by_name = {point.name: point for point in self.usual}
        self._modules = dict(model.get_decoder().named_modules()) | dict(model.named_modules())

    @property
    def depth(self) -> int:
        return len(self._layers)

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys(point.stage for point in self.usual))

    @property
    def inside_layers(self) -> list[Point]:
        """The usual points up to the last layer's output, and the output of each norm between a layer's blocks."""
        norms = [
            Point(f"layers.{number}.{name}", module, "output", f"layers.{number}")
            for number, layer in enumerate(self._layers)
            for name, module in layer.named_children()
            if "Norm" in type(module).__name__
        ]
        return [point for point in self.usual if point.stage not in ("norm", "logits")] + norms

    def _of_layer(self, number: int) -> list[Point]:
        layer, stage = self._layers[number], f"layers.{number}"
        points = []
        for block in (each for each in self._blocks if each.layer == number):
            points.append(Point(f"{block.name}.input", block.module, "input", stage))
            points.append(Point(block.name, block.module, "output", stage, part=block.name))
        norm = architecture.child(layer, _NORMS_BEFORE_MLP)
        if norm is None and architecture.child(layer, ("input_layernorm",)) is not None:
            norm = architecture.child(layer, ("post_attention_layernorm",))
        if norm is not None and not getattr(layer, "use_parallel_residual", False):
            points.append(Point(f"{stage}.residual", norm, "input", stage, is_residual=True))
        return [*points, Point(stage, layer, "output", stage, is_residual=True)]

    def find(self, name: str) -> Point | None:
        """Return the point that has this name, or None."""
        if point := self._by_name.get(name) or self._by_other_name(name):
            return point
        path = name.removesuffix(".input").removesuffix(".output")
        module = self._modules.get(path) if path else None
        if module is None:
            return self._by_name.get(name.removesuffix(".output"))
        side: Literal["input", "output"] = "input" if name.endswith(".input") else "output"
        if side == "input" and module in self._layers:
            return self._by_other_name(f"layers.{self._layers.index(module)}.input")
        same = (point for point in self.usual if point.module is module and point.side == side)
        return next(same, None) or self._of_module(name, module, side)

    def _by_other_name(self, name: str) -> Point | None:
        """Find a layer's input, or the block that a hybrid has in the place of attention or of an MLP."""
        if not (match := re.fullmatch(r"layers\.(\d+)(?:\.(attention|mlp))?(\.input)?", name)):
            return None
        number, kind, side = int(match[1]), match[2], match[3] or ""
        if not kind:
            return self._by_name.get(f"layers.{number - 1}" if number else "embeddings") if side else None
        blocks = [each for each in self._blocks if each.layer == number]
        blocks = [each for each in blocks if (each.kind in ("mlp", "experts")) == (kind == "mlp")]
        return self._by_name[blocks[0].name + side] if len(blocks) == 1 else None

    def _of_module(self, name: str, module: Any, side: Literal["input", "output"]) -> Point:
        layers = (f"layers.{at}" for at, layer in enumerate(self._layers) if module in layer.modules())
        stage = next(layers, "logits" if module is self._model.get_output_embeddings() else "embeddings")
        inside = next((block.name for block in self._blocks if module in block.module.modules()), None)
        return Point(name, module, side, stage, inside=inside)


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
        states = None if point in found else _by_token(value, len(ids))
        if states is None:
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
