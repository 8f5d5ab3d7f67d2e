"""Synthetic Qwen3 weights that are the same bytes on every machine."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from parity.errors import BadInput
from parity.host.console import note
from parity.host.files import user_cache, write_atomic
from parity.schema.codec import canonical, digest, readable
from parity.schema.row import Seeded

_CHUNK = 1 << 24
Shapes = dict[str, tuple[int, ...]]


def materialize(seeded: Seeded) -> Path:
    """Return the folder of a seeded model in the user's cache, generating it on first use."""
    folder = user_cache() / "seeded" / digest(seeded)[:16]
    if not (folder / "model.safetensors").is_file() or not (folder / "config.json").is_file():
        shapes = _shapes(seeded.config)
        note(f"generating {sum(map(math.prod, shapes.values())):,} seeded weights in {folder}")
        write_atomic(folder / "config.json", readable(dict(sorted(seeded.config.items()))))
        write_atomic(folder / "model.safetensors", _file(shapes, seeded.seed))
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
    """Yield a safetensors file in pieces. Its header is laid out here, so that no library can change its hash."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, shape in shapes.items():
        end = offset + 2 * math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [offset, end]}
        offset = end
    encoded = canonical(header)
    encoded += b" " * (-len(encoded) % 8)
    yield len(encoded).to_bytes(8, "little") + encoded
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
