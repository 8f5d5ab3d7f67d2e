"""Converting between a tensor for each expert and one tensor for all of a layer's experts."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from parity.reference.quantization.base import DequantizedTensor
from parity.reference.quantization.checkpoint import Checkpoint
from parity.store.host.files import read_bytes
from parity.store.records.codec import parse_json

FUSED = re.compile(r"(?P<experts>.*\.experts)\.(?P<product>gate_up|down)_proj(?P<bias>_bias)?")
SINGLE = re.compile(r"(?P<experts>.*\.experts)\.(?P<number>\d+)\.(?P<product>gate|up|down)_proj\.(?P<kind>weight|bias)")
_ONLY_FUSED = ("gpt_oss", "llama4", "llama4_text")
"""The architectures that transformers loads only with fused experts. Each has the inputs before the outputs."""


@dataclass(frozen=True, slots=True)
class FusedLayout:
    """How a checkpoint arranges fused experts."""

    inputs_first: bool
    interleaved: bool
    """Whether the gate's and the up projection's outputs alternate, as in gpt-oss."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, experts: str) -> "FusedLayout":
        gate_up, down = (checkpoint.shape(f"{experts}.{product}_proj") for product in ("gate_up", "down"))
        return cls(gate_up[2] == 2 * down[1], _model_type(checkpoint) == "gpt_oss")

    def split(self, name: str, fused: Tensor) -> dict[str, Tensor]:
        """Return views of each expert's part of a fused tensor, by name, with the outputs first."""
        fused = fused.mT if self.inputs_first and fused.ndim == 3 else fused
        halves = (fused[:, 0::2], fused[:, 1::2]) if self.interleaved else fused.chunk(2, dim=1)
        names = single_names(name, len(fused))
        products = halves if len(names[0]) == 2 else (fused,)
        return {each: values[n] for n, own in enumerate(names) for each, values in zip(own, products, strict=True)}

    def fuse(self, name: str, count: int, read: Callable[[str], Tensor]) -> Tensor:
        experts = ([read(each) for each in own] for own in single_names(name, count))
        return self.join([torch.stack(product) for product in zip(*experts, strict=True)])

    def join(self, products: list[Tensor]) -> Tensor:
        """Return the fused tensor, given a stack of all the experts for each of its products, outputs first."""
        fused = torch.stack(products, dim=1 + self.interleaved).flatten(1, 2)
        return fused.mT if self.inputs_first and fused.ndim == 3 else fused


def single_names(fused: str, count: int) -> list[list[str]]:
    """Return, for each expert, the names of its tensors that a fused tensor holds."""
    match = FUSED.fullmatch(fused)
    assert match
    kind, products = "bias" if match["bias"] else "weight", match["product"].split("_")
    return [[f"{match['experts']}.{n}.{product}_proj.{kind}" for product in products] for n in range(count)]


def fused_name(single: str) -> str | None:
    """Return the name of the fused tensor that would hold one expert's tensor, or None for any other tensor."""
    if not (match := SINGLE.fullmatch(single)):
        return None
    product = "down" if match["product"] == "down" else "gate_up"
    return f"{match['experts']}.{product}_proj{'_bias' if match['kind'] == 'bias' else ''}"


def in_layout_of(
    original: Checkpoint | None, quantized: Checkpoint, tensors: Iterable[DequantizedTensor]
) -> Iterator[DequantizedTensor]:
    """Yield the tensors with their experts fused or split as the original's are, or else as transformers needs them."""
    only_fused = _model_type(quantized) in _ONLY_FUSED
    numbers = re.findall(r"\.experts\.(\d+)\.", " ".join(quantized.files))
    count = max(map(int, numbers), default=0) + 1
    waiting: dict[str, dict[str, DequantizedTensor]] = {}
    for tensor in tensors:
        name = fused_name(tensor.name)
        if name and (name in original.files if original else only_fused):
            group = waiting.setdefault(name, {})
            group[tensor.name] = tensor
            if len(group) == sum(map(len, single_names(name, count))):
                yield _fused(name, count, waiting.pop(name), original, quantized)
        elif original and FUSED.fullmatch(tensor.name) and single_names(tensor.name, 1)[0][0] in original.files:
            singles = FusedLayout(inputs_first=False, interleaved=False).split(tensor.name, tensor.values)
            yield from (replace(tensor, name=each, values=values) for each, values in singles.items())
        else:
            yield tensor
    # Where an expert is missing, the others keep their own names, and whatever reads them reports the fused tensor.
    yield from (tensor for group in waiting.values() for tensor in group.values())


def _fused(
    name: str, count: int, group: dict[str, DequantizedTensor], original: Checkpoint | None, quantized: Checkpoint
) -> DequantizedTensor:
    if original:
        layout = FusedLayout.of(original, name.rpartition(".")[0])
    else:
        layout = FusedLayout(inputs_first=True, interleaved=_model_type(quantized) == "gpt_oss")
    coarsest = max(group.values(), key=lambda each: each.allowed_error)
    return replace(coarsest, name=name, values=layout.fuse(name, count, lambda each: group[each].values))


def _model_type(checkpoint: Checkpoint) -> object:
    """Read it without transformers, which would need the model's own code for some."""
    return parse_json(read_bytes(checkpoint.folder / "config.json"), "config.json").get("model_type")
