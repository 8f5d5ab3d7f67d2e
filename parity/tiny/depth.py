"""Shortening a config to its first layers.

Keeping the first layers, and no selection of them, leaves every rule such as "each sixth layer is global" true, also
in an engine that has the rule built in.
"""

import re
from typing import Any

from parity.tiny.widths import Settings, first_size

_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "decoder_layers", "depth")
_DRAFT_LAYERS = re.compile(r"num_nextn_predict_layers|mtp_num_(hidden_)?layers|num_mtp_(modules|layers)")
_MOST_KINDS = 6
"""A setting with more values than this, over all layers, does not tell kinds of layer apart."""


def depth_of(settings: Settings) -> int | None:
    listed = settings.get("layers_block_type")
    return first_size(settings, _DEPTHS) or (len(listed) if listed else None)


def fewest_layers(settings: Settings) -> int:
    """Return how many layers it takes to meet every combination of the settings that are given by layer."""
    depth = depth_of(settings) or 1
    drafts = _drafts(settings)
    columns = [value for key, value in settings.items() if _is_by_layer(key, value, depth, drafts)]
    columns = [column[:depth] for column in columns if len(set(map(str, column))) <= _MOST_KINDS]
    layers = [str(values) for values in zip(*columns, strict=True)]
    return max((layers.index(kind) + 1 for kind in layers), default=1)


def shortened(settings: Settings, depth: int) -> Settings:
    """Return one level of a config with only its first layers, and with none for speculative decoding."""
    if not (old := depth_of(settings)):
        return settings
    short = {key: _cut(key, value, old, min(depth, old), _drafts(settings)) for key, value in settings.items()}
    if depth < old and settings.get("num_kv_shared_layers"):  # these are the last layers
        short["num_kv_shared_layers"] = min(settings["num_kv_shared_layers"], depth // 2)
    return short


def _drafts(settings: Settings) -> int:
    counts = (value for key, value in settings.items() if _DRAFT_LAYERS.fullmatch(key) and type(value) is int)
    return max(counts, default=0)


def _is_by_layer(key: str, value: Any, depth: int, drafts: int) -> bool:
    """Return whether a setting has an entry for each layer, and perhaps for the draft layers that follow them."""
    is_sequence = isinstance(value, list) or (isinstance(value, str) and key.endswith("pattern"))
    return is_sequence and depth <= len(value) <= depth + drafts and not re.search("token|factor|multipliers", key)


def _cut(key: str, value: Any, old: int, new: int, drafts: int) -> Any:
    if key == "use_mtp":
        return False
    if type(value) is int:
        if _DRAFT_LAYERS.fullmatch(key):
            return 0
        return value * new // old if key in _DEPTHS and value % old == 0 else value
    if isinstance(value, dict) and key != "id2label":
        if all(str(name).isdecimal() for name in value):
            return {number: entry for number, entry in value.items() if int(number) < new}
        return {name: _cut(name, entry, old, new, drafts) for name, entry in value.items()}
    if re.search("layer|idx|index", key) and _lists_layers(value):
        return [number for number in value if number < new]
    return value[:new] if _is_by_layer(key, value, old, drafts) else value


def _lists_layers(value: Any) -> bool:
    return isinstance(value, list) and all(type(item) is int for item in value) and value == sorted(set(value))
