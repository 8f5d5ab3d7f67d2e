"""Reading w takes most of the time, and a row cannot be rounded until all of it has been read.

So the best method depends on what fits on the chip. Each has a file of its own:

- `resident`: x and a few whole rows of w fit, so w is read once.
- `slabs`: several programs share a row and exchange its maximum, so w is still read once.
- `separate`: w is quantized into memory first. This takes any shape.
"""

from typing import Literal, NamedTuple

import candidate_resident
import candidate_separate
import candidate_slabs


class Tiles(NamedTuple):
    method: Literal["resident", "slabs", "separate"]
    m: int
    n: int
    k: int
    warps: int
    stages: int
    span: int
    """How many tiles of w one program takes in turn. For `separate`, how many matrices one launch takes."""
    streams: int = 1
    """How many streams the launches of `separate` alternate between."""
    overlap: bool = False
    """Whether to start a kernel or a read while the one before still runs. Only Hopper and later can do that."""


TUNED = {
    ("sm_90", 32, 1280, 8192): Tiles("slabs", 32, 64, 512, 4, 1, 20, 1, True),
    ("sm_90", 128, 1280, 8192): Tiles("slabs", 128, 64, 1024, 8, 1, 20, 1, True),
    ("sm_90", 512, 1280, 8192): Tiles("separate", 128, 128, 128, 4, 3, 4, 2, False),
    ("sm_90", 64, 8192, 1024): Tiles("resident", 64, 16, 1024, 4, 4, 64, 1, True),
    ("sm_90", 256, 8192, 1024): Tiles("separate", 128, 128, 128, 4, 3, 1, 2, True),
}
"""By architecture, M, N and K."""

METHODS = {"resident": candidate_resident, "slabs": candidate_slabs, "separate": candidate_separate}


def untuned(batch, m, k):
    if m <= 64 and k in (256, 512, 1024):
        return Tiles("resident", 64, 16, k, 4, 1, 16)
    return Tiles("separate", 64, 64, 128, 4, 2, batch) if m <= 64 else Tiles("separate", 128, 128, 128, 8, 2, batch)


def launches(arch, out, x, w):
    (batch, m, k), n = x.shape, w.shape[1]
    tiles = TUNED.get((arch, m, n, k)) or untuned(batch, m, k)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    yield from METHODS[tiles.method].launches(tiles, options, out, x, w)
