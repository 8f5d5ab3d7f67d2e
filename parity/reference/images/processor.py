"""The model's own processor, which turns a rendered prompt and its images into the model's inputs."""

import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from parity.engines.transcripts.images import read_image
from parity.engines.transcripts.spelling import LeftOut
from parity.errors import CannotRun, ParityError, brief
from parity.reference.hf.loading import ModelFolder, quiet_transformers
from parity.reference.images.passes import (
    IdsWithImages,
    ImageVariant,
    Inputs,
    PromptImages,
    TileCache,
    Variants,
    digest_of,
    varied,
)
from parity.reference.images.resizing import Resizing, rounding_at_random
from parity.reference.patching import applied

_SHOWN_WIDTH, _TILES_A_ROW = 480, 4


class ModelProcessor:
    def __init__(self, checkpoint: ModelFolder, model: Any) -> None:
        self.own, self._tiles = _load(checkpoint), TileCache()
        self._token: int | None = getattr(model.config, "image_token_id", None)
        if self._token is None or "pixel_values" not in inspect.signature(model.forward).parameters:
            raise CannotRun(f"parity cannot give images to a {type(model).__name__}.")
        self.settings = self.own.image_processor
        self._inputs = lru_cache(4)(self._prepare)

    def ids(self, text: str, urls: list[str], variants: Variants) -> IdsWithImages:
        """Return the IDs of a rendered prompt. Raise LeftOut if the processor refuses it."""
        return self._ids(partial(self._inputs, text, tuple(urls)), variants)

    def _ids(self, prepare: Callable[[Variants], Inputs], variants: Variants) -> IdsWithImages:
        inputs = prepare(variants)
        digest = digest_of(each for name, each in inputs.items() if name not in ("input_ids", "attention_mask"))
        images = PromptImages(prepare, variants, digest, self._token or 0, self._tiles)
        return IdsWithImages(inputs["input_ids"][0].tolist(), images)

    def _prepare(self, text: str, urls: tuple[str, ...], variants: Variants) -> Inputs:
        decoded = (varied(variants, "decoded", read_image(url)) for url in varied(variants, "urls", urls))
        images = [varied(variants, "image", on_colour(ImageOps.exif_transpose(each), "white")) for each in decoded]
        options, resizing = varied(variants, "options", {}), varied(variants, "resizing", Resizing())
        # As in transformers, the tokenizer adds a start token unless the template has.
        start = self.own.tokenizer.bos_token
        options |= {"add_special_tokens": not (start and text.startswith(start)), "return_tensors": "pt"}
        try:
            with quiet_transformers(), applied([] if resizing == Resizing() else [resizing.edit()]):
                inputs = self.own(text=[varied(variants, "text", text)], images=[images], **options)
        except ParityError:
            raise
        except Exception as error:  # each processor refuses in its own way
            raise LeftOut(f"the model's processor refuses the prompt ({brief(error, 80)})") from None
        tensors = {name: each for name, each in inputs.items() if torch.is_tensor(each)}
        if any(each.step == "tiles" for each in variants):
            pixels = torch.cat([tiles for tiles, _ in varied(variants, "tiles", self._tiles_of(images, tensors))])
            tensors["pixel_values"] = pixels.reshape(tensors["pixel_values"].shape)
        return dict(varied(variants, "inputs", tensors))

    def _tiles_of(self, images: list[Image.Image], inputs: Inputs) -> list[tuple[torch.Tensor, int]]:
        """Return each image's tiles with the number of them in a row. Other layouts count as one row of all."""
        pixels = inputs["pixel_values"]
        if pixels.ndim == 2 and "image_grid_thw" in inputs:
            side = self.settings.merge_size
            tiles, grids = pixels.unflatten(0, (-1, side**2)), (inputs["image_grid_thw"][:, 1:] // side).tolist()
            sizes = [rows * columns for rows, columns in grids]
        elif pixels.ndim == 5 and hasattr(self.settings, "max_image_size"):
            layout = self.settings([images], return_row_col_info=True)
            tiles, grids = pixels[0], list(zip(layout["rows"][0], layout["cols"][0], strict=True))
            sizes = [rows * columns + 1 for rows, columns in grids]
        else:
            tiles, grids, sizes = pixels.flatten(0, -4) if pixels.ndim > 4 else pixels, [], []
        if sum(sizes) != len(tiles):
            return [(tiles, len(tiles))]
        return [(each, max(columns, 1)) for each, (_, columns) in zip(tiles.split(sizes), grids, strict=True)]

    def picture(self, images: PromptImages) -> Image.Image | None:
        """Return the model's inputs as a picture, tile by tile. None if their layout is not known."""
        inputs, settings = images.prepare(images.variants), self.settings
        pixels = inputs.get("pixel_values", torch.zeros(0))
        if pixels.ndim == 2 and "image_grid_thw" in inputs:
            grids, merged, patch = inputs["image_grid_thw"], settings.merge_size, settings.patch_size
            tiles = []
            for patches, (_, rows, columns) in zip(pixels.split(grids.prod(1).tolist()), grids.tolist(), strict=True):
                blocks = patches.view(rows // merged, columns // merged, merged, merged, 3, -1, patch, patch)
                tiles.append(blocks[:, :, :, :, :, 0].permute(4, 0, 2, 5, 1, 3, 6).reshape(3, rows * patch, -1))
        elif pixels.ndim >= 4 and pixels.shape[-3] == 3:
            tiles = list(pixels.flatten(0, -4))
        else:
            return None
        height, width = (int(1.03 * max(each.shape[axis] for each in tiles)) + 1 for axis in (1, 2))
        across = len(tiles) if len(tiles) <= _TILES_A_ROW + 1 else _TILES_A_ROW
        sheet = Image.new("RGB", (across * width, math.ceil(len(tiles) / across) * height), "white")
        for number, tile in enumerate(tiles):
            values = 255 * (tile.permute(1, 2, 0).numpy() * settings.image_std + settings.image_mean)
            shown = Image.fromarray(values.round().clip(0, 255).astype(np.uint8))
            sheet.paste(shown, (number % across * width, number // across * height))
        return ImageOps.contain(sheet, (_SHOWN_WIDTH, _SHOWN_WIDTH), Image.Resampling.NEAREST)

    def by_another_library(self, prompt: IdsWithImages) -> IdsWithImages:
        """Return the prompt of a correct engine that rounds otherwise as it resizes, and as it decodes a JPEG."""
        is_replaced = getattr(self.settings, "backend", "") == "pil"

        def decoded(image: Image.Image) -> Image.Image:
            if is_replaced and image.format not in ("JPEG", "MPO"):
                return image
            values = np.asarray(on_colour(ImageOps.exif_transpose(image), "white"))
            values = values + np.random.default_rng(0).integers(-1, 2, values.shape)
            return Image.fromarray(values.clip(0, 255).astype(np.uint8))

        resizing = ImageVariant("filter", "", "resizing", lambda usual: replace(usual, method=rounding_at_random))
        return self._ids(prompt.images.prepare, (resizing, ImageVariant("decoder", "", "decoded", decoded)))


def on_colour(image: Image.Image, colour: str) -> Image.Image:
    """Return an image in RGB, with this colour behind whatever is transparent."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image.convert("RGBA")).convert("RGB")


def _load(checkpoint: ModelFolder) -> Any:
    """Load the processor with Pillow as its backend, and without its part for videos, which needs torchvision."""
    from transformers import AutoProcessor, ProcessorMixin

    declared = ProcessorMixin.get_attributes.__func__
    without_video = classmethod(lambda kind: [name for name in declared(kind) if name != "video_processor"])
    with checkpoint.reading("processor") as options, applied([(ProcessorMixin, "get_attributes", without_video)]):
        processor = AutoProcessor.from_pretrained(checkpoint.folder, backend="pil", video_processor=None, **options)
    if not hasattr(processor, "image_processor"):
        raise CannotRun("the model's files have no processor for images, such as preprocessor_config.json.")
    return processor
