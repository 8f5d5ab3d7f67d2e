"""Ways to resize an image, and how one of them takes the place of Pillow's inside a model's processor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from parity.reference.patching import Edit
from parity.store.records.oracle import Floats

Size = tuple[int, int]
ResizeMethod = Callable[[Image.Image, Size, int], Image.Image]
"""It also gets the filter that the processor asks for."""
by_pillow: ResizeMethod = Image.Image.resize


def with_filter(resample: int) -> ResizeMethod:
    return lambda image, size, _: by_pillow(image, size, resample)


def _rounded_down(values: Floats) -> Image.Image:
    return Image.fromarray(np.clip(values.round(3), 0, 255).astype(np.uint8))


def _in_floats(image: Image.Image, size: Size, resample: int) -> Floats:
    bands = [np.asarray(by_pillow(band.convert("F"), size, resample)) for band in image.split()]
    return np.dstack(bands).round(3)


def rounding_at_random(image: Image.Image, size: Size, resample: int) -> Image.Image:
    """The right filter. Pillow rounds and clips after each axis, and other libraries once or never."""
    values = _in_floats(image, size, resample)
    return _rounded_down(values + 0.99 * np.random.default_rng(0).random(values.shape))


def rounding_down(image: Image.Image, size: Size, resample: int) -> Image.Image:
    return _rounded_down(_in_floats(image, size, resample))


def sampling(mode: str, *, by_corners: bool = False) -> ResizeMethod:
    """Return a method without antialiasing, as in OpenCV. With `by_corners` it is llama.cpp's, which rounds down."""

    def resize(image: Image.Image, size: Size, _: int) -> Image.Image:
        pixels = torch.tensor(np.asarray(image)).permute(2, 0, 1)[None].float()
        pixels = torch.nn.functional.interpolate(pixels, size[::-1], mode=mode, align_corners=by_corners or None)
        return _rounded_down(pixels[0].permute(1, 2, 0).numpy() + (0 if by_corners else 0.5))

    return resize


def by_cubics(image: Image.Image, size: Size, _: int) -> Image.Image:
    """llama.cpp's bicubic: the cubic through four neighbours, with no antialiasing and no shift to pixel centres."""
    values = np.asarray(image, np.float32)
    for length in size[::-1]:
        places = np.arange(length) * (len(values) / length)
        t = (places % 1).astype(np.float32)[:, None, None]
        weights = {
            at: math.prod((t - other) / (at - other) for other in range(-1, 3) if other != at) for at in range(-1, 3)
        }
        rows = (weight * values.take(places.astype(int) + at, axis=0, mode="clip") for at, weight in weights.items())
        values = np.asarray(sum(rows)).swapaxes(0, 1)
    return _rounded_down(values + 0.5)


@dataclass(frozen=True)
class Resizing:
    method: ResizeMethod = by_pillow
    of_overview: ResizeMethod | None = None
    """Another method for the square that shows a tiled image as a whole."""
    in_one_step: bool = False
    """Whether each size is made from the original, where a processor resizes again and again."""
    fit: Callable[[float, float], float] | None = None
    """Chooses one scale for both axes, so that the image is padded or cropped, and not stretched."""

    def edit(self) -> Edit:
        originals: dict[int, Image.Image] = {}

        def resize(
            image: Image.Image, size: Size, resample: int = Image.Resampling.BICUBIC, **_: object
        ) -> Image.Image:
            if image.mode != "RGB":
                return by_pillow(image, size, resample)
            original = originals.get(hash(image.tobytes()), image)
            source = original if self.in_one_step or self.fit else image
            if original is not image and size[0] == size[1] < max(image.size):
                resized = (self.of_overview or self.method)(original if self.in_one_step else image, size, resample)
            else:
                resized = self._fitted(source, size, resample)
            originals[hash(resized.tobytes())] = original
            return resized

        return Image.Image, "resize", resize

    def _fitted(self, image: Image.Image, size: Size, resample: int) -> Image.Image:
        if not self.fit:
            return self.method(image, size, resample)
        scale = self.fit(size[0] / image.width, size[1] / image.height)
        width, height = (math.ceil(length * scale - 1e-6) for length in image.size)
        canvas = Image.new("RGB", size)
        corner = (int((size[0] - width) / 2), int((size[1] - height) / 2))
        canvas.paste(self.method(image, (width, height), resample), corner)
        return canvas
