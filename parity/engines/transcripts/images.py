"""The images in a request. They are read from data URIs, and no URL is ever fetched."""

import base64
import io
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from parity.errors import BadInput
from parity.store.records.row import Prompt

if TYPE_CHECKING:
    from PIL.Image import Image

NEEDS_EXTRA = "images need Pillow: pip install 'parity[images]'"
MOST_BYTES, MOST_PIXELS, MOST_IMAGES = 32 << 20, 40_000_000, 32
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")


def can_read_images() -> bool:
    return find_spec("PIL") is not None


def takes_images(config: Mapping[str, Any]) -> bool:
    """Return whether a config.json describes a model with a vision tower."""
    keys = ("vision_config", "vision_tower", "mm_vision_tower", "img_processor", "thinker_config")
    return any(config.get(key) for key in keys)


def image_urls(messages: list[dict[str, Any]] | None) -> list[str]:
    parts = (part for each in messages or () if isinstance(each.get("content"), list) for part in each["content"])
    images = (part.get("image_url") for part in parts if isinstance(part, dict) and part.get("type") == "image_url")
    return [str(each.get("url") if isinstance(each, dict) else each) for each in images]


def is_embedded(url: str) -> bool:
    return url[:5].lower() == "data:"


def read_image(url: str, where: str = "a request") -> "Image":
    """Decode a data URI. An image that is too large is refused by its header."""
    from PIL import Image

    header, _, data = url.partition(",")
    if len(data) * 3 // 4 > MOST_BYTES:
        raise BadInput(f"{where}: an image is over the limit of {MOST_BYTES >> 20} MB.")
    if not header.lower().endswith(";base64"):
        raise BadInput(f"{where}: an image must be a data URI in base64, as in data:image/png;base64,iVBOR...")
    too_large = BadInput(f"{where}: an image is over the limit of {MOST_PIXELS // 10**6} megapixels.")
    try:
        with warnings.catch_warnings(action="ignore"):  # Pillow warns of sizes that are refused here
            image = Image.open(io.BytesIO(base64.b64decode(data + "==")), formats=_FORMATS)
            if image.width * image.height > MOST_PIXELS:
                raise too_large
            image.load()
    except Image.DecompressionBombError:
        raise too_large from None
    except (OSError, ValueError, SyntaxError, EOFError):
        raise BadInput(f"{where}: an image is damaged, or is no PNG, JPEG, WebP, GIF or BMP.") from None
    return image


def refuse_bad_images(messages: list[dict[str, Any]] | None, where: str) -> None:
    for url in image_urls(messages)[:MOST_IMAGES]:  # a prompt with more is never read
        if is_embedded(url) and can_read_images():
            read_image(url, where)


def data_uri(image: "Image") -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def refuse_bad_prompts(prompts: list[Prompt], file: str) -> None:
    for number, prompt in enumerate(prompts, 1):
        if not all(map(is_embedded, image_urls(prompt.messages))):
            raise BadInput(f"{file}, prompt {number}: parity fetches no image. Give it as a data URI in base64.")
        refuse_bad_images(prompt.messages, f"{file}, prompt {number}")


def without_images(message: dict[str, Any]) -> dict[str, Any]:
    if not image_urls([message]):
        return message
    parts = message["content"]
    return message | {"content": [{"type": "text", "text": ""} if "image_url" in each else each for each in parts]}
