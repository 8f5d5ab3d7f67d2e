"""Making a tiny model's weights from their recipe.

Only PCG64's raw bits and correctly rounded arithmetic are used, so that neither the processor nor the version of a
library can change a byte.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from parity.schema.codec import canonical
from parity.schema.recipe import FloatType, IntegerTensor, RandomTensor, Recipe

_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8}
_CHUNK = 1 << 22


def recipe_file(recipe: Recipe) -> bytes:
    """Return a recipe as JSON, with a line for each tensor."""
    lines = (b"%s:%s" % (canonical(name), canonical(tensor)) for name, tensor in sorted(recipe.tensors.items()))
    start = b'{"format":%d,"dtype":%s,"tensors":{\n' % (recipe.format, canonical(recipe.dtype))
    return start + b",\n".join(lines) + b"\n}}\n"


def safetensors_header(tensors: dict[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """Return the start of a safetensors file for these dtypes and shapes. No library lays it out, or can change it."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, (dtype, shape) in tensors.items():
        end = offset + _ITEM_SIZES[dtype] * math.prod(shape)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = canonical(header)
    encoded += b" " * (-len(encoded) % 8)
    return len(encoded).to_bytes(8, "little") + encoded


def weights_file(recipe: Recipe, seed: int) -> Iterator[bytes]:
    """Yield a safetensors file in pieces."""
    # The widest type comes first, so that every tensor is aligned.
    tensors = dict(sorted(recipe.tensors.items(), key=lambda item: (isinstance(item[1], RandomTensor), item[0])))
    yield safetensors_header(
        {
            name: (recipe.dtype if isinstance(tensor, RandomTensor) else "I64", tensor.shape)
            for name, tensor in tensors.items()
        }
    )
    for name, tensor in tensors.items():
        if isinstance(tensor, IntegerTensor):
            yield np.resize(np.array(tensor.values, "<i8"), tensor.shape).tobytes()
        else:
            yield from (_stored(values, recipe.dtype) for values in draw(tensor, name, seed))


def draw(tensor: RandomTensor, name: str, seed: int) -> Iterator[NDArray[np.float32]]:
    """Yield a tensor's values in pieces. Each tensor has a random stream of its own."""
    bits = np.random.PCG64([seed, zlib.crc32(name.encode())])
    for start in range(0, size := math.prod(tensor.shape), _CHUNK):
        parts = bits.random_raw(min(_CHUNK, size - start)).astype("<u8").view("<i2").reshape(-1, 4)
        # Three uniform values in [-1, 1) add up to a variance of 1. The fourth gives a sign.
        normal = (parts[:, 0].astype(np.float64) + parts[:, 1] + parts[:, 2]) / 32768
        centre = np.where(parts[:, 3] < 0, tensor.mean - tensor.either_side, tensor.mean + tensor.either_side)
        yield (centre + tensor.std * normal).astype(np.float32)


def _stored(values: NDArray[np.float32], dtype: FloatType) -> bytes:
    if dtype == "BF16":  # NumPy has no such type. It is the upper half of a float32.
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f4" if dtype == "F32" else "<f2").tobytes()
