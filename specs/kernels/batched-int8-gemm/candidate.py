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
import triton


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


METHODS = {"resident": candidate_resident, "slabs": candidate_slabs, "separate": candidate_separate}


def choose_tiles(arch, batch, m, n, k):
    is_resident = m <= 64 and k in (256, 512, 1024)
    if arch != "sm_90":
        if is_resident:
            return Tiles("resident", 64, 16, k, 4, 1, 16)
        return Tiles("separate", 64, 64, 128, 4, 2, batch) if m <= 64 else Tiles("separate", 128, 128, 128, 8, 2, batch)
    # Each span leaves about one program for each processor, or two where two fit.
    if is_resident:
        return Tiles("resident", 64, 16, k, 4, 4, triton.cdiv(batch * n, 16 * 128), 1, True)
    if m <= 128 and k in (2048, 4096, 8192):
        slab, warps, programs = (512, 4, 256) if m <= 32 else (1024, 8, 128)
        span = triton.cdiv(n, 64 * max(1, programs // (batch * k // slab)))
        return Tiles("slabs", max(32, triton.next_power_of_2(m)), 64, slab, warps, 1, span, 1, True)
    side = 64 if m <= 64 or batch * m * n < 128**3 else 128
    span = min(batch, triton.cdiv(128, triton.cdiv(m, 128) * triton.cdiv(n, 128)))
    return Tiles("separate", side, side, 128, 4, 3, span, 1 if span == batch else 2, span == 1)


def launches(arch, out, x, w):
    (batch, m, k), n = x.shape, w.shape[1]
    tiles = choose_tiles(arch, batch, m, n, k)
    options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
    yield from METHODS[tiles.method].launches(tiles, options, out, x, w)
