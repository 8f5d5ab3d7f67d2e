"""Conversations about images that a seed draws. Most are long and narrow, which takes the fewest tiles."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
from PIL import Image

from parity.engines.transcripts.images import data_uri

Turns = list[dict[str, Any]]
ONE_COLOUR, DETAIL, TWO_IMAGES = "one colour", "fine detail", "two images"
_EVEN_SIZE = (448, 112)
"""Models take this aspect ratio as it is, so a plain colour reaches them unchanged by any way of resizing."""
_FEW_TOKENS = 256
_QUESTIONS = (
    "Describe what you see as fully as you can: its colours, its shapes and its texture, and what it may be a part of.",
    "Write several sentences on this picture for someone who cannot see it. Begin with its colours, then the pattern.",
)
"""They are longer than a block of a prefix cache, so that the whole image lies in the part that it reuses."""


def _says(role: str, *parts: str | Image.Image) -> dict[str, Any]:
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image_url", "image_url": {"url": data_uri(each)}}
        for each in parts
    ]
    return {"role": role, "content": content if any(each["type"] != "text" for each in content) else parts[0]}


class DrawnImages:
    """`length_of` gives the number of tokens in a conversation's prompt."""

    def __init__(self, draw: random.Random, length_of: Callable[[Turns], int]) -> None:
        self._draw, self._length_of = draw, length_of
        self._generator = np.random.default_rng(draw.getrandbits(64))
        self.kinds: dict[str, Callable[[], list[Turns]]] = {
            ONE_COLOUR: self._one_text_twice,
            DETAIL: lambda: [self._asking(self._detail(self._narrow()))],
            "a larger image in an earlier turn": self._large,
            "a tall image that is partly transparent": self._transparent,
            TWO_IMAGES: self._two,
            "a square image": lambda: [self._asking(self._detail((self._draw.randrange(97, 127, 2),) * 2, cell=2))],
        }
        """Each draws new conversations of its kind. The first ones tell most for their cost."""

    def _label(self) -> str:
        """It comes before the image, so that no request shares a cached image with another by chance."""
        return f"This is picture {self._draw.randrange(10**5)}."

    def _asking(self, image: Image.Image) -> Turns:
        return [_says("user", self._label(), image, self._draw.choice(_QUESTIONS))]

    def _narrow(self, scale: int = 1) -> tuple[int, int]:
        return scale * self._draw.randrange(181, 209, 2) + scale - 1, scale * self._draw.randrange(
            37, 42, 2
        ) + scale - 1

    def _detail(self, size: tuple[int, int], cell: int = 1) -> Image.Image:
        """Return noise over patches of colour. It keeps clear of black and white, where libraries clip differently."""

        def cells(side: int) -> Any:
            signs = self._generator.choice((-1, 1), (size[1] // side + 1, size[0] // side + 1, 3))
            return signs.repeat(side, 0).repeat(side, 1)[: size[1], : size[0]]

        return Image.fromarray((128 + 50 * cells(cell) + 36 * cells(min(size) // 2 + 1)).astype(np.uint8))

    def _colours(self) -> list[Image.Image]:
        """Return two strong colours that differ in each channel."""
        levels = self._draw.sample((25, 150, 230), 3)
        colours = [tuple(each + self._draw.randrange(-15, 16) for each in np.roll(levels, by)) for by in (0, 1)]
        return [Image.new("RGB", _EVEN_SIZE, colour) for colour in colours]

    def _one_text_twice(self) -> list[Turns]:
        earlier, question = (
            [_says("user", self._label()), _says("assistant", "Show me.")],
            self._draw.choice(_QUESTIONS),
        )
        return [[*earlier, _says("user", image, question)] for image in self._colours()]

    def _large(self) -> list[Turns]:
        """The largest that costs few tokens, or no more than a small one."""
        sizes = [self._narrow(scale) for scale in (2, 3, 6)]
        lengths = [self._length_of([_says("user", Image.new("RGB", size, "red"))]) for size in sizes]
        size = max(size for size, length in zip(sizes, lengths, strict=True) if length <= max(lengths[0], _FEW_TOKENS))
        shown = _says("user", self._label(), self._detail(size, cell=2))
        return [[shown, _says("assistant", "I see it."), _says("user", self._draw.choice(_QUESTIONS))]]

    def _transparent(self) -> list[Turns]:
        image = self._detail(self._narrow()[::-1])
        alpha = np.linspace(-128, 384, image.height).clip(0, 255).astype(np.uint8)
        image.putalpha(Image.fromarray(alpha[:, None].repeat(image.width, 1)))
        return [self._asking(image)]

    def _two(self) -> list[Turns]:
        grey, question = self._detail(_EVEN_SIZE, cell=4).convert("L"), "Describe the first one, and then the second."
        return [[_says("user", self._label(), grey, "And here is another.", self._colours()[0], question)]]
