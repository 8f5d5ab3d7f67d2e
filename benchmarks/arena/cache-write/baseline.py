"""A graph cannot leave rows out, so padding writes a real token once more."""

import torch


def run(key, value, key_cache, value_cache, slots):
    tokens = torch.where(slots >= 0, torch.arange(len(slots), device=slots.device), slots.argmax())
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache.flatten(0, 1).index_copy_(0, slots[tokens], new[tokens])
