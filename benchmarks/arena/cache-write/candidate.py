from tasks.triton2triton.vllm.triton_reshape_and_cache_flash.source.triton_reshape_and_cache_flash import (
    reshape_and_cache_flash,
)


def run(key, value, key_cache, value_cache, slots):
    # Only an FP8 cache reads the scales. Without them the launcher would copy some from the host, as no graph can.
    reshape_and_cache_flash(key, value, key_cache, value_cache, slots, k_scale=key, v_scale=value)
