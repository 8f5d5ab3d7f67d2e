"""A prompt that has images, and the reference's pass over it."""

import hashlib
import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from parity.reference.patching import Edit, applied, on_input
from parity.reference.widening import Float32Accumulation
from parity.store.records.golden import TOP_K
from parity.store.records.trace import Output

Inputs = dict[str, Tensor]
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
"""The inputs that mark the image tokens, which then get their own positions or attend to each other."""
_KEPT_TILES = 64


@dataclass(frozen=True)
class ImageVariant:
    """One way in which an engine may prepare images otherwise than the model's processor does."""

    kind: str
    """Two variants of one kind exclude each other."""
    words: str
    step: Literal["parts", "text", "urls", "decoded", "image", "options", "resizing", "tiles", "inputs"]
    edit: Callable[[Any], Any]


Variants = tuple[ImageVariant, ...]


def varied(variants: Variants, step: str, value: Any) -> Any:
    for each in variants:
        value = each.edit(value) if each.step == step else value
    return value


def digest_of(tensors: Iterable[Tensor]) -> bytes:
    digest = hashlib.sha256()
    for each in tensors:
        digest.update(each.cpu().contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


class IdsWithImages(list[int]):
    """A prompt's IDs, and what its image tokens stand for. The pixels are large, so they are made when needed."""

    def __init__(self, ids: list[int], images: "PromptImages") -> None:
        super().__init__(ids)
        self.images = images

    def __eq__(self, other: object) -> bool:
        has_other_images = isinstance(other, IdsWithImages) and other.images.digest != self.images.digest
        return list.__eq__(self, other) is True and not has_other_images

    def __ne__(self, other: object) -> bool:
        return not self == other


@dataclass(frozen=True)
class PromptImages:
    prepare: Callable[[Variants], Inputs]
    variants: Variants
    digest: bytes
    token: int
    tiles: "TileCache"

    def logits(self, model: Any, prompt: list[int], reply: list[int]) -> Tensor:
        """Return the logits that predict each token of the reply."""
        ids = torch.tensor([prompt + reply[:-1]], device=model.device)
        # A model may write the image token. There it stands for no image, and only the embeddings may know of it.
        is_written = (ids == self.token) & (torch.arange(ids.shape[1], device=ids.device) >= len(prompt))
        inputs = {
            name: each.to(model.device, model.dtype if each.is_floating_point() else None)
            for name, each in self.prepare(self.variants).items()
            if name != "attention_mask"
        }
        inputs["input_ids"] = ids.masked_fill(is_written, 0)
        for name in inputs.keys() & TOKEN_TYPES:
            inputs[name] = (inputs["input_ids"] == self.token) * inputs[name].max()
        edits = [on_input(model.get_output_embeddings(), lambda states: states[:, -len(reply) :])]
        if is_written.any():
            edits.append(on_input(model.get_input_embeddings(), partial(_with_written, ids, is_written)))
        if hasattr(model.base_model, "rope_deltas"):  # Qwen-VL would shift the positions of the next text by these
            edits.append((model.base_model, "rope_deltas", None))
        summing = nullcontext() if model.dtype == torch.float32 else Float32Accumulation()
        with torch.no_grad(), summing, applied(edits + self.tiles.edits(model)):
            logits: Tensor = model(**inputs, use_cache=False).logits[0]
        return logits


def _with_written(ids: Tensor, is_written: Tensor, given: Tensor) -> Tensor:
    return torch.where(is_written, ids, given) if given.shape == ids.shape else given


class TileCache:
    """Runs a tower that takes tiles, as SmolVLM's does, once for each. Most variants leave most tiles as they are."""

    def __init__(self) -> None:
        self._outputs: OrderedDict[bytes, Any] = OrderedDict()

    def edits(self, model: Any) -> list[Edit]:
        tower = getattr(model.base_model, "vision_model", None)
        takes_tiles = tower and "patch_attention_mask" in inspect.signature(tower.forward).parameters
        return [(tower, "forward", partial(self._by_tile, tower.forward))] if tower and takes_tiles else []

    def _by_tile(self, forward: Any, pixel_values: Tensor, patch_attention_mask: Tensor, **named: Any) -> Any:
        outputs = []
        for pixels, mask in zip(pixel_values.split(1), patch_attention_mask.split(1), strict=True):
            key = digest_of([pixels, mask])
            if key not in self._outputs:
                self._outputs[key] = forward(pixel_values=pixels, patch_attention_mask=mask, **named)
            self._outputs.move_to_end(key)
            outputs.append(self._outputs[key])
            if len(self._outputs) > _KEPT_TILES:
                self._outputs.popitem(last=False)
        return type(outputs[0])(last_hidden_state=torch.cat([each.last_hidden_state for each in outputs]))


def decode_with_images(model: Any, prompt: IdsWithImages, tokens: int, ends: list[int]) -> Output:
    """Decode greedily. Each token takes a whole pass, so this is for a few short replies."""
    ids: list[int] = []
    while len(ids) < tokens and not (ids and ids[-1] in ends):
        best = prompt.images.logits(model, prompt, [*ids, 0]).float().log_softmax(1).topk(TOP_K)
        ids.append(int(best.indices[-1, 0]))
    return Output(ids, best.indices.cpu().numpy(), best.values.cpu().numpy())
