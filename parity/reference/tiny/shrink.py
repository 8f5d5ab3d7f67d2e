"""Shrinking a config.json, which may wrap its text model and hold towers for images and audio.

It keeps the first layers, and no selection of them, so that every rule such as "each sixth layer is global" stays
true. A size is recognised by its name, and never grows. Windows, chunk sizes, RoPE settings, soft caps, multipliers and
the size of a head are kept. So is the original's spelling, such as `rope_scaling`, because engines read that.
"""

import re
from collections.abc import Iterator
from typing import Any

VOCABULARY = 512
"""The size of the vocabulary of a model that comes without a tokenizer."""
_FEWEST_LAYERS, _MOST_LAYERS_TRIED = 4, 24
_TOKEN_IDS = re.compile(r".*_token_(ids?|index)|(pad|bos|eos|unk|mask)_index")
_TEXT_WIDTH = re.compile(r"(out|text|output|llm)_hidden_size|projection_dim|output_proj_dims|out_dim")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_blocks", "decoder_layers", "depth")
_DRAFT_LAYERS = re.compile(r"num_nextn_predict_layers|mtp_num_(hidden_)?layers|num_mtp_(modules|layers)")
_MOST_KINDS = 6
"""A setting with more values than this, over all layers, does not tell kinds of layer apart."""
Settings = dict[str, Any]

HIDDEN = 128
_LARGEST_HEAD = 256
_HEADS, _EXPERTS, _ACTIVE_EXPERTS, _GROUPS = 4, 8, 2, 2

_HIDDEN_SIZE = ("hidden_size", "n_embd", "d_model", "emb_dim", "embed_dim")
_QUERY_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads")
_KEY_HEADS = re.compile(r"key_value_heads|kv_heads|kv_n_heads|num_key_heads|num_query_groups")
_IN_PROPORTION = re.compile(
    r"(word_embed_proj|embedding|ple_embed)_dim|(input_|output_)?embedding_size|lru_width|attention_hidden_size"
    r"|mamba_d_ssm|block_dim|conv_dim(_out)?|adapter_(in|out)_dim"
)
_LIMITS = {
    r".*(moe|expert|shared).*(intermediate|ffn_hidden)_size": 128,
    r".*intermediate_size.*|.*ffn_dim|ffn_hidden_size|[dn]_inner|dff|dim_ff|block_ff_dim|feed_forward_size": 256,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": _EXPERTS,
    r"num_experts_per_tok(en)?|experts_per_token|top_k_experts|moe_(k|top_?k)": _ACTIVE_EXPERTS,
    r"n_groups?|num_expert_group|mamba_n_?groups|o_groups": _GROUPS,
    r".*_heads?(_per_layer)?": _HEADS,
    r"(swa_)?[qo]_lora_rank|hc_lowrank|prompt_mid_dim|router_hidden_size|moe_latent_size": 128,
    r"vision_output_dim|projector_(input|output|hidden)_(dim|size)": 128,
    r"hidden_size_per_layer_input|laurel_rank": 16,
    r"(mamba_dt|time_step)_rank": 16,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 1024,
}
# Each is the number of heads and the size of one, which together must fill a Mamba block's inner size.
_MAMBA_HEADS = (("mamba_n_heads", "mamba_d_head"), ("n_mamba_heads", "mamba_headdim"), ("num_heads", "head_dim"))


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


def hidden_size(settings: Settings) -> int | None:
    return first_size(settings, _HIDDEN_SIZE)


def narrowed(settings: Settings, heads_fill_hidden: bool) -> Settings:
    """Return a config with smaller sizes.

    With `heads_fill_hidden`, the hidden size stays the number of heads times their size, as some architectures need.
    """
    small = {key: _limited(str(key), value) for key, value in settings.items()}
    for key, value in settings.items():
        if type(value) is int and _KEY_HEADS.search(key) and _shares_keys(settings, key):
            small[key] = min(value, _HEADS // 2)
        elif re.search("index.*heads", str(key)):  # MiniMax-M3 has one of these for each key head
            small[key] = min(value, _HEADS // 2) if type(value) is int else value
    groups = first_size(settings, ("n_group", "num_expert_group"))
    chosen = settings.get("topk_group")
    if groups and type(chosen) is int:
        small["topk_group"] = min(chosen, _GROUPS if chosen == groups else _GROUPS // 2)
    if old := hidden_size(settings):
        new = min(old, _new_hidden_size(settings, old, heads_fill_hidden))
        for key, value in settings.items():
            if type(value) is int and (key in _HIDDEN_SIZE or _IN_PROPORTION.fullmatch(key)):
                small[key] = new if value == old else min(value, -(-value * new // old // 32) * 32)
        _fill_mamba_heads(settings, small, old, new)
    return small


def _limited(key: str, value: Any) -> Any:
    if isinstance(value, dict):
        return narrowed(value, heads_fill_hidden=True)
    limit = next((limit for pattern, limit in _LIMITS.items() if re.fullmatch(pattern, key)), None)
    if limit is None or re.search(r"(dim|_d|size|experts)_head$", key) or key == "d_head":
        return value
    if isinstance(value, list):
        return [_limited(key, item) for item in value]
    return min(value, limit) if type(value) is int else value


def _shares_keys(settings: Settings, key: str) -> bool:
    """Return whether these key heads are fewer than the heads that read them."""
    readers = (key.replace("key_value", "attention"), key.replace("num_key_heads", "num_value_heads"), *_QUERY_HEADS)
    return bool(settings[key] < (first_size(settings, tuple(name for name in readers if name != key)) or _HEADS + 1))


def _new_hidden_size(settings: Settings, old: int, heads_fill_hidden: bool) -> int:
    heads = first_size(settings, _QUERY_HEADS)
    has_own_head_size = first_size(settings, ("head_dim", "qk_rope_head_dim", "kv_channels", "dim_head"))
    if not heads or (has_own_head_size and not heads_fill_hidden):
        return HIDDEN
    return min(old // heads, _LARGEST_HEAD) * min(heads, _HEADS)


def _fill_mamba_heads(settings: Settings, small: Settings, old: int, new: int) -> None:
    if not (expand := first_size(settings, ("mamba_expand", "expand"))):
        return
    before, after = settings.get("mamba_d_ssm") or expand * old, small.get("mamba_d_ssm") or expand * new
    for count, size in _MAMBA_HEADS:
        if type(settings.get(size)) is int and settings.get(count) == before / settings[size] and after < before:
            small[size] = settings[size] if after % (_GROUPS * settings[size]) == 0 else after // _HEADS
            small[count] = after // small[size]


def first_size(settings: Settings, keys: tuple[str, ...]) -> int | None:
    """Return the value of the first of these settings that is a whole number."""
    return next((settings[key] for key in keys if type(settings.get(key)) is int), None)
