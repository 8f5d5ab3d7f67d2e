"""Token i goes to slot slots[i] of each cache. A negative slot marks padding, which goes nowhere."""

import torch


def inputs(tokens, heads, width, pages, page):
    key, value = torch.randn(2, tokens, heads, width).half()
    key_cache, value_cache = torch.randn(2, pages, page, heads, width).half()
    slots = torch.randperm(pages * page)[:tokens]
    return {"key": key, "value": value, "key_cache": key_cache, "value_cache": value_cache, "slots": slots}


def reference(key, value, key_cache, value_cache, slots):
    real = slots >= 0
    key_cache.flatten(0, 1)[slots[real]] = key[real]
    value_cache.flatten(0, 1)[slots[real]] = value[real]
    return {"key_cache": key_cache.float(), "value_cache": value_cache.float()}
