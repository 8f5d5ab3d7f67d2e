"""The points in a model at which hidden states can be compared, and their names."""

import re
from dataclasses import dataclass
from typing import Any, Literal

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
        if not path or (module := self._modules.get(path)) is None:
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
