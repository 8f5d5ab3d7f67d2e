"""Synthetic weights that are the same bytes on every machine."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import BadInput, CannotRun
from parity.host.console import note
from parity.host.files import read_bytes, sha256, user_cache, write_atomic
from parity.schema.codec import convert, digest, parse_json, readable
from parity.schema.recipe import Recipe
from parity.schema.row import Seeded
from parity.workspace.recipes import safetensors_header, weights_file

RECIPE = "recipe.json"
_CHUNK = 1 << 24
Shapes = dict[str, tuple[int, ...]]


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
        for start in range(0, size := math.prod(shape), _CHUNK):
            count = min(_CHUNK, size - start)
            yield values[bits.random_raw(-(-count // 8)).astype("<u8").view("u1")[:count]].tobytes()
