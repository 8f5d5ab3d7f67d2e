"""The ways in which engines prepare images otherwise than the model's processor: those that are right, and faults."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from parity.reference.images.passes import TOKEN_TYPES, ImageVariant, Inputs
from parity.reference.images.processor import on_colour
from parity.reference.images.resizing import by_cubics, rounding_down, sampling, with_filter

Parts = list[dict[str, Any]]
CHANNELS_SWAPPED = "swapped colour channels"
_FILTERS = {"bilinear": 2, "bicubic": 3, "Lanczos": 1, "nearest-neighbour": 0, "box": 4, "Hamming": 5}
_NORMALIZATIONS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet's
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP's
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0, 0, 0), (1, 1, 1)),
)


def _resizing(kind: str, words: str, **changes: Any) -> ImageVariant:
    return ImageVariant(kind, words, "resizing", lambda usual: replace(usual, **changes))


def _without_alpha(image: Image.Image) -> Image.Image:
    return image.convert("RGB")


def _as_stored(image: Image.Image) -> Image.Image:
    image.getexif().clear()
    return image


ROUNDED_DOWN = _resizing("filter", "resized pixels are rounded down", method=rounding_down)
ALSO_RIGHT = (
    ImageVariant("orientation", "a photo's EXIF orientation is ignored", "decoded", _as_stored),
    ImageVariant("alpha", "transparency is dropped, and not laid over white", "decoded", _without_alpha),
    ROUNDED_DOWN,
)
"""transformers itself does the first two or not, depending on how it is handed an image."""


def _filters(own: int | None) -> dict[str, ImageVariant]:
    """Return the filters besides the model's own, by their names."""
    right = next((name for name, number in _FILTERS.items() if number == own), "the model's own")
    methods = {f"a {name} filter": with_filter(number) for name, number in _FILTERS.items() if number != own}
    methods |= {f"a {name} filter without antialiasing": sampling(name) for name in ("bilinear", "bicubic")}
    methods["the nearest pixel to the upper left"] = sampling("nearest")
    return {
        name: _resizing("filter", f"the image is resized with {name}, and not with {right}", method=method)
        for name, method in methods.items()
    }


def _resize_faults(own: int | None) -> Iterator[ImageVariant]:
    by_corners = sampling("bilinear", by_corners=True)
    padded = "as llama.cpp does, the image is padded with black where the model stretches it, and"
    words = f"{padded} its tiles and its overview are resized with other filters, which do not antialias"
    yield _resizing("filter", words, method=by_cubics, of_overview=by_corners, in_one_step=True, fit=min)
    yield _resizing(
        "filter", f"{padded} resized with a bilinear filter that does not antialias", method=by_corners, fit=min
    )
    yield from _filters(own).values()
    yield _resizing("steps", "the image is resized in one step, where the model takes several", in_one_step=True)
    yield _resizing("fit", "the image is padded to keep its aspect ratio, where the model stretches it", fit=min)
    yield _resizing("fit", "the image is cropped to keep its aspect ratio, where the model stretches it", fit=max)


def _squared(how: str, square: Callable[..., Image.Image], side: Callable[..., float], **more: Any) -> ImageVariant:
    def edit(image: Image.Image) -> Image.Image:
        return square(image, (round(side(image.size)),) * 2, **more)

    return ImageVariant("shape", f"the aspect ratio is lost: the image is {how} to a square", "image", edit)


def _turned(how: str, method: Image.Transpose) -> ImageVariant:
    return ImageVariant("turn", f"the image is {how}", "image", lambda image: image.transpose(method))


def _channel_order(order: str) -> ImageVariant:
    def edit(image: Image.Image) -> Image.Image:
        return Image.merge("RGB", [image.getchannel(name) for name in order])

    return ImageVariant("channels", f"the colour channels are in the order {order}, and not RGB", "image", edit)


def normalization(settings: Any, mean: Any, deviation: Any) -> ImageVariant:
    def in_words(values: Any) -> str:
        texts = [f"{round(each, 3) + 0:g}" for each in np.broadcast_to(values, 3).tolist()]
        return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"

    pairs = {"mean": (mean, settings.image_mean), "deviation": (deviation, settings.image_std)}
    differences = [
        f"a {name} of {in_words(found)} in place of {in_words(right)}"
        for name, (found, right) in pairs.items()
        if not np.allclose(found, right, rtol=0, atol=0.002)
    ]
    words = f"the image is normalized with {' and '.join(differences) or 'slightly other values'}"
    options = {"image_mean": list(map(float, mean)), "image_std": list(map(float, deviation))}
    return ImageVariant("normalization", words, "options", lambda usual: usual | options)


def _normalizations(settings: Any) -> Iterator[ImageVariant]:
    mean, deviation = (np.broadcast_to(each, 3) for each in (settings.image_mean, settings.image_std))
    pairs: list[Any] = [each for pair in _NORMALIZATIONS for each in (pair, (pair[0], deviation), (mean, pair[1]))]
    pairs += [(deviation, mean), (mean / 255, deviation / 255), (mean[::-1], deviation[::-1])]
    pairs += [(mean + shift, deviation) for shift in (-0.25, -0.1, 0.1, 0.25)]
    pairs += [(mean, deviation * factor) for factor in (0.5, 0.8, 1.25)]
    for pair in dict.fromkeys(tuple(tuple(map(float, each)) for each in pair) for pair in pairs):
        if min(pair[1]) > 0:
            yield normalization(settings, *pair)


def _tile_order(how: str, reorder: Callable[[Tensor, int], Tensor]) -> ImageVariant:
    """`reorder` gets one image's tiles, or for Qwen-VL the patches of each token, and how many make a row."""
    words = f"the tiles or patches are in the wrong order: {how}"
    return ImageVariant("tiles", words, "tiles", lambda images: [(reorder(*each), each[1]) for each in images])


def _first_swapped(tiles: Tensor, _: int) -> Tensor:
    return torch.cat([tiles[:2].flip(0), tiles[2:]])


def _by_columns(tiles: Tensor, across: int) -> Tensor:
    whole = len(tiles) // across * across
    return tiles[[*np.arange(whole).reshape(-1, across).T.flat, *range(whole, len(tiles))]]


def _as_text(inputs: Inputs) -> Inputs:
    return inputs | {name: inputs[name] * 0 for name in inputs.keys() & TOKEN_TYPES}


def _grid_turned(inputs: Inputs) -> Inputs:
    return inputs | {name: inputs[name][:, [0, 2, 1]] for name in inputs.keys() & {"image_grid_thw"}}


def _placed(where: str, is_late: Callable[[dict[str, Any]], bool]) -> ImageVariant:
    words = f"the image tokens are put {where} the text of their message"
    return ImageVariant("place", words, "parts", lambda parts: sorted(parts, key=is_late))


def _marked(words: str, marker: str, instead: str) -> ImageVariant:
    return ImageVariant("marks", words, "text", lambda text: text.replace(marker, instead))


def _with_empty_text(parts: Parts) -> Parts:
    """Some templates, as SmolVLM's, leave out a space only where an image comes first."""
    return [{"type": "text", "text": ""}, *parts]


def stale(earlier: dict[tuple[str, ...], tuple[str, ...]]) -> ImageVariant:
    words = "a cache ignores the image: the model sees that of an earlier request with the same text"
    return ImageVariant("request", words, "urls", lambda urls: earlier.get(urls, urls))


_IMAGES_REVERSED = ImageVariant("order", "the images of a prompt are in reverse order", "urls", lambda urls: urls[::-1])
_TILES_REVERSED = _tile_order("reversed", lambda tiles, _: tiles.flip(0))
_TILES_BY_COLUMNS = _tile_order("column by column", _by_columns)
_IMAGE_AS_TEXT = ImageVariant(
    "positions", "the image tokens get the positions and the mask of text", "inputs", _as_text
)


def rivals(settings: Any) -> dict[str, ImageVariant]:
    """Return the faults that a check rules out one by one, by the words with which a pass names them."""
    filters = _filters(getattr(settings, "resample", None))
    close = ("a bilinear filter", "a bicubic filter", "a Lanczos filter", "a bicubic filter without antialiasing")
    found = {CHANNELS_SWAPPED: _channel_order("BGR")} | {name: filters[name] for name in close if name in filters}
    if getattr(settings, "do_normalize", False):
        mean, deviation = (np.broadcast_to(each, 3) for each in (settings.image_mean, settings.image_std))
        found["a mean that is 0.05 too low"] = normalization(settings, mean - 0.05, deviation)
        found["a deviation that is 15% too low"] = normalization(settings, mean, 0.85 * deviation)
    return found | {
        "tiles in reverse order": _TILES_REVERSED,
        "tiles column by column": _TILES_BY_COLUMNS,
        "images in reverse order": _IMAGES_REVERSED,
        "the positions of text for an image": _IMAGE_AS_TEXT,
    }


def image_faults(settings: Any, marker: str, token: str) -> Iterator[ImageVariant]:
    """Yield the known faults. The template writes `marker` for an image, and the processor looks for `token` in it."""
    yield ImageVariant("marks", "a space is put before an image that opens a message", "parts", _with_empty_text)
    for name, text in (("space", " "), ("line break", "\n")):
        yield _marked(f"a {name} is put before the image", marker, text + marker)
        yield _marked(f"a {name} is put after the image", marker, marker + text)
    yield _marked("the tokens that open and close an image are missing", marker, token)
    yield _placed("before", lambda part: part["type"] == "text")
    yield _placed("after", lambda part: part["type"] != "text")
    yield from _resize_faults(getattr(settings, "resample", None))
    yield from (_channel_order("".join(order)) for order in list(permutations("RGB"))[:0:-1])
    yield _IMAGES_REVERSED
    yield ImageVariant("order", "each image of a prompt is its first", "urls", lambda urls: urls[:1] * len(urls))
    yield ImageVariant("order", "each image of a prompt is its last", "urls", lambda urls: urls[-1:] * len(urls))
    yield from (_TILES_REVERSED, _TILES_BY_COLUMNS, _IMAGE_AS_TEXT)
    yield _tile_order("reversed before the overview", lambda tiles, _: tiles.roll(1, 0).flip(0))
    yield _tile_order("the last comes first", lambda tiles, _: tiles.roll(1, 0))
    yield _tile_order("the first comes last", lambda tiles, _: tiles.roll(-1, 0))
    yield _tile_order("the first two are swapped", _first_swapped)
    yield _tile_order("reversed patch by patch", lambda tiles, _: tiles.flip(0, 1) if tiles.ndim == 3 else tiles)
    yield ImageVariant("positions", "the rows and columns of the image's grid are swapped", "inputs", _grid_turned)
    if getattr(settings, "do_normalize", False):
        yield from _normalizations(settings)
    if getattr(settings, "do_image_splitting", False):
        yield ImageVariant(
            "tiling",
            "the image is not split into tiles",
            "options",
            lambda usual: usual | {"do_image_splitting": False},
        )
    for side in (max, min, lambda size: math.sqrt(math.prod(size))):
        yield _squared("stretched", Image.Image.resize, side)
    yield _squared("cropped", ImageOps.fit, min)
    yield from (
        _squared(f"padded with {colour}", ImageOps.pad, max, color=colour) for colour in ("black", "white", "gray")
    )
    yield _turned("mirrored", Image.Transpose.FLIP_LEFT_RIGHT)
    yield _turned("upside down", Image.Transpose.FLIP_TOP_BOTTOM)
    yield _turned("transposed", Image.Transpose.TRANSPOSE)
    yield ImageVariant("channels", "the image is made grey", "image", lambda image: image.convert("L").convert("RGB"))
    yield ImageVariant("alpha", "transparency is laid over black", "decoded", lambda image: on_colour(image, "black"))
