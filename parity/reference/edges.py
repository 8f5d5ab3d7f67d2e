"""Reading a model's edges from its config."""

from collections.abc import Iterator
from typing import Any

from parity.reference.hf.loading import context_length
from parity.store.records import edges
from parity.store.records.edges import Edge

_DELTA_RULE_CHUNK = 64
"""No config gives it. transformers and flash-linear-attention both use this."""
_LEAST_ROOM = 16
"""A window that is about as long as the context never slides."""


def edges_of(config: Any) -> list[Edge]:
    """Return the edges that lie within the model's context, shortest first."""
    context = context_length(config)
    # An attribute that differs between layers cannot be read from the config itself.
    values = config.get_text_config().to_dict()
    found = {
        (length, kind)
        for kind, length in (*_of_layers(values), *_of_rope(values))
        if type(length) is int and length > 1 and (context is None or length + _LEAST_ROOM <= context)
    }
    return [Edge(kind, length) for length, kind in sorted(found)]


def _of_layers(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    kinds = " ".join(map(str, values.get("layer_types") or values.get("attention_layers") or ()))
    has_window = any(word in kinds for word in ("sliding", "local")) or not kinds
    if has_window and values.get("use_sliding_window", True):
        overrides = (values.get("per_layer_config") or {}).values()
        for layer in (values, *overrides):
            for name in ("sliding_window", "sliding_window_size", "attention_window_size", "window_size"):
                yield edges.SLIDING_WINDOW, layer.get(name)
    if "chunked" in kinds or not kinds:
        yield edges.ATTENTION_CHUNK, values.get("attention_chunk_size")
    if values.get("attn_temperature_tuning"):
        yield edges.ATTENTION_TEMPERATURE, values.get("floor_scale")
    yield edges.SPARSE_ATTENTION, values.get("index_topk")
    if chunk := values.get("mamba_chunk_size") or values.get("chunk_size"):
        yield edges.STATE_CHUNK, chunk
    elif "linear_attention" in kinds:
        yield edges.STATE_CHUNK, _DELTA_RULE_CHUNK


def _of_rope(values: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    rope = values.get("rope_parameters") or values.get("rope_scaling") or {}
    for table in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        original = table.get("original_max_position_embeddings") or values.get("original_max_position_embeddings")
        if "long_factor" in table:
            yield edges.ROPE_SWITCH, original
        elif table.get("rope_type", table.get("type")) not in (None, "default"):
            yield edges.ROPE_SCALING, original
