"""Synthetic weights that are the same bytes on every machine.

Only PCG64's raw bits and correctly rounded arithmetic are used, so that neither the processor nor the version of a
library can change a byte.
"""

import math
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta
from numpy.typing import NDArray

from parity.errors import BadInput, CannotRun
from parity.store.host.console import note
from parity.store.host.files import read_bytes, sha256, user_cache, write_atomic
from parity.store.records.codec import FORMAT, Record, canonical, convert, digest, parse_json, readable
from parity.store.records.row import Seeded

Shape = tuple[Annotated[int, Meta(ge=0)], ...]
FloatType = Literal["F32", "F16", "BF16"]
_MOST_WEIGHTS = 2_000_000_000
RECIPE = "recipe.json"
Shapes = dict[str, tuple[int, ...]]
_ITEM_SIZES = {"F32": 4, "F16": 2, "BF16": 2, "I64": 8}
_CHUNK = 1 << 22


class RandomTensor(Record, tag="random"):
    """Values that are close to normally distributed."""

    shape: Shape
    std: float
    mean: float = 0.0
    either_side: float = 0.0
    """An amount that is added to each value or taken from it, at random."""


class IntegerTensor(Record, tag="integers"):
    """A table of whole numbers, such as the experts that each token is sent to."""

    shape: Shape
    values: list[int]
    """The tensor's first values, which repeat until it is full."""


class Recipe(Record):
    dtype: FloatType
    tensors: dict[str, RandomTensor | IntegerTensor]
    format: int = FORMAT

    def __post_init__(self) -> None:
        if self.size > _MOST_WEIGHTS:
            raise ValueError(f"It describes {self.size:,} weights, and the limit is {_MOST_WEIGHTS:,}")

    @property
    def size(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values())


def materialize(seeded: Seeded) -> Path:
    """Return the folder of a seeded Qwen3 in the user's cache, generating it on first use."""
    folder = user_cache() / "seeded" / digest(seeded)[:16]
    if not (folder / "model.safetensors").is_file() or not (folder / "config.json").is_file():
        shapes = _shapes(seeded.config)
        note(f"generating {sum(map(math.prod, shapes.values())):,} seeded weights in {folder}")
        write_atomic(folder / "config.json", readable(dict(sorted(seeded.config.items()))))
        write_atomic(folder / "model.safetensors", _file(shapes, seeded.seed))
    return folder


def materialize_tiny(source: Path, seed: int) -> Path:
    """Return the folder of a tiny model in the user's cache, generating it on first use from the files in `source`."""
    if not (source / RECIPE).is_file():
        raise CannotRun(f"no weights: {source} lacks {RECIPE}, from which they are generated. Restore it from git.")
    paths = (path for path in source.rglob("[!.]*") if path.is_file())
    files = {path.relative_to(source).as_posix(): read_bytes(path) for path in paths}
    folder = user_cache() / "seeded" / digest([seed, {name: sha256(data) for name, data in files.items()}])[:16]
    recipe_text, where = files.pop(RECIPE), str(source / RECIPE)
    if not all((folder / name).is_file() for name in (*files, "model.safetensors")):
        recipe = convert(parse_json(recipe_text, where), Recipe, where)
        note(f"generating {recipe.size:,} seeded weights in {folder}")
        for name, data in files.items():
            write_atomic(folder / name, data)
        write_atomic(folder / "model.safetensors", weights_file(recipe, seed))
    return folder


def _shapes(config: dict[str, Any]) -> Shapes:
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    needed = (*sizes, "num_key_value_heads", "head_dim")
    if config.get("model_type") != "qwen3" or not config.get("tie_word_embeddings"):
        raise BadInput("seeded weights need model_type = 'qwen3' and tie_word_embeddings = true in their config.")
    if missing := [key for key in needed if not isinstance(config.get(key), int)]:
        raise BadInput(f"seeded weights need a whole number for '{missing[0]}' in their config.")
    vocabulary, hidden, mlp, layers, heads, kv_heads, head = (config[key] for key in needed)
    block: Shapes = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (heads * head, hidden),
        "self_attn.k_proj": (kv_heads * head, hidden),
        "self_attn.v_proj": (kv_heads * head, hidden),
        "self_attn.o_proj": (hidden, heads * head),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
    }
    blocks = {f"model.layers.{n}.{name}.weight": shape for n in range(layers) for name, shape in block.items()}
    return {"model.embed_tokens.weight": (vocabulary, hidden), **blocks, "model.norm.weight": (hidden,)}


def _file(shapes: Shapes, seed: int) -> Iterator[bytes]:
    """Yield a safetensors file in pieces."""
    yield safetensors_header({name: ("F16", shape) for name, shape in shapes.items()})
    bits = np.random.PCG64(seed)
    for name, shape in shapes.items():
        if len(shape) == 1:
            yield np.ones(shape, "<f2").tobytes()
            continue
        # Each raw byte is read as an int8 and scaled, which float16 and bfloat16 both hold exactly.
        values = (np.arange(256).astype("i1") * 2.0 ** (-10 if "embed" in name else -11)).astype("<f2")
        size = math.prod(shape)
        for start in range(0, size, _CHUNK):
            count = min(_CHUNK, size - start)
            yield values[bits.random_raw(-(-count // 8)).astype("<u8").view("u1")[:count]].tobytes()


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
    size = math.prod(tensor.shape)
    for start in range(0, size, _CHUNK):
        parts = bits.random_raw(min(_CHUNK, size - start)).astype("<u8").view("<i2").reshape(-1, 4)
        # Three uniform values in [-1, 1) add up to a variance of 1. The fourth gives a sign.
        normal = (parts[:, 0].astype(np.float64) + parts[:, 1] + parts[:, 2]) / 32768
        centre = np.where(parts[:, 3] < 0, tensor.mean - tensor.either_side, tensor.mean + tensor.either_side)
        yield (centre + tensor.std * normal).astype(np.float32)


def _stored(values: NDArray[np.float32], dtype: FloatType) -> bytes:
    if dtype == "BF16":  # NumPy has no such type. It is the upper half of a float32.
        return (values.view(np.uint32) >> 16).astype("<u2").tobytes()
    return values.astype("<f4" if dtype == "F32" else "<f2").tobytes()
