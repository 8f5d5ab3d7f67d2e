"""Narrowing a config: fewer heads and experts, and smaller hidden sizes.

A setting is recognised by its name, and never grows. One that is not recognised is kept, as are all windows, chunk
sizes, RoPE settings, soft caps and multipliers. So is the size of a head, on which RoPE and an engine's kernels depend.
"""

import re
from typing import Any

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
    if groups and type(chosen := settings.get("topk_group")) is int:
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
