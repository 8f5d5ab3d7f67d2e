"""Shrinking a whole config.json, which may wrap its text model and hold towers for images and audio.

The result keeps the spelling of the original, such as `rope_scaling` or `hybrid_override_pattern`, because engines
read that. It gains a setting only where a default has to be overridden.
"""

import re
from collections.abc import Iterator
from typing import Any

from parity.tiny.depth import depth_of, fewest_layers, shortened
from parity.tiny.widths import Settings, hidden_size, narrowed

VOCABULARY = 512
"""The size of the vocabulary of a model that comes without a tokenizer."""
_FEWEST_LAYERS, _MOST_LAYERS_TRIED = 4, 24
_TOKEN_IDS = re.compile(r".*_token_(ids?|index)|(pad|bos|eos|unk|mask)_index")
_TEXT_WIDTH = re.compile(r"(out|text|output|llm)_hidden_size|projection_dim|output_proj_dims|out_dim")


def smaller_configs(given: Settings, config: Any, keep_vocabulary: bool) -> Iterator[Settings]:
    """Yield the candidates for a tiny config, from the fewest layers to all of them.

    `given` is the file's content, and `config` is what transformers makes of it.
    """
    text = config.get_text_config(decoder=True)
    full = _with_defaults(given, config)
    text_settings = next((level for level, part in _levels(full, config) if part is text), full)
    depth = depth_of(text_settings) or 1
    fewest = min(max(fewest_layers(text_settings), _FEWEST_LAYERS), depth)
    for layers in sorted({*range(fewest, min(depth, _MOST_LAYERS_TRIED)), fewest, depth}):
        candidates: list[Settings] = []
        for heads_fill_hidden in (False, True):
            small_text = shortened(narrowed(text_settings, heads_fill_hidden), layers)
            small = _around_text(full, config, text_settings, small_text)
            if not keep_vocabulary:
                small = _with_small_vocabulary(small, text_settings.get("vocab_size") or 0)
            if (candidate := _spelt_as(given, full, small)) not in candidates:
                candidates.append(candidate)
        yield from candidates


def _parts(config: Any) -> dict[str, Any]:
    parts = {name: getattr(config, name, None) for name in config.sub_configs}
    return {name: part for name, part in parts.items() if hasattr(part, "sub_configs")}


def _with_defaults(given: Settings, config: Any) -> Settings:
    parts = {name: _with_defaults(given.get(name) or {}, part) for name, part in _parts(config).items()}
    defaults: Settings = config.to_dict()
    return defaults | {key: value for key, value in given.items() if value is not None} | parts


def _levels(settings: Settings, config: Any) -> Iterator[tuple[Settings, Any]]:
    yield settings, config
    for name, part in _parts(config).items():
        yield from _levels(settings[name], part)


def _around_text(settings: Settings, config: Any, text: Settings, small_text: Settings) -> Settings:
    """Return a level with the small text model in its place, and with one narrow layer in each tower."""
    if settings is text:
        small = dict(small_text)
    else:
        small = shortened(narrowed(settings, heads_fill_hidden=True), 1)
        old, new, inner = hidden_size(settings), hidden_size(small), settings.get("intermediate_size")
        if old and new and type(inner) is int and inner % old == 0:  # Llama 4's projector depends on this ratio
            small["intermediate_size"] = inner // old * new
        for key, value in settings.items():
            is_text_width = _TEXT_WIDTH.fullmatch(key) or (key == "hidden_size" and _parts(config))
            if is_text_width and value == hidden_size(text):
                small[key] = hidden_size(small_text)
    return small | {name: _around_text(settings[name], part, text, small_text) for name, part in _parts(config).items()}


def _with_small_vocabulary(settings: Settings, old: int) -> Settings:
    """Return a config with a small vocabulary, to whose end the special tokens are moved."""
    moved: dict[int, int] = {}

    def changed(key: Any, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: changed(name, value[name]) for name in sorted(value, key=str)}
        if isinstance(value, list):
            return [changed(key, item) for item in value]
        if type(value) is int and _TOKEN_IDS.fullmatch(str(key)) and value >= VOCABULARY // 2:
            return moved.setdefault(value, VOCABULARY - 1 - len(moved))
        is_vocabulary = type(value) is int and "vocab_size" in str(key) and value > old // 2
        return min(value, VOCABULARY) if is_vocabulary else value

    return dict(changed("", settings)) if old > VOCABULARY else settings


def _spelt_as(given: Settings, full: Settings, small: Settings) -> Settings:
    """Return the settings that were given, with their new values, and the defaults that had to change."""
    spelt = {key: None if given[key] is None else small[key] for key in given}
    for key, value in small.items():
        if isinstance(value, dict) and "model_type" in value:
            spelt[key] = _spelt_as(given.get(key) or {}, full[key], value)
        elif given.get(key) is None and type(value) is int:
            # By default the size of a head follows from the hidden size, which has changed.
            is_head_size = key == "head_dim" and "qk_rope_head_dim" not in small
            if value != full[key] or (is_head_size and hidden_size(small) != hidden_size(full)):
                spelt[key] = value
    return spelt
