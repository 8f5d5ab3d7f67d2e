import torch


def inputs(rows, width):
    cache = torch.randn(64 * rows, width).bfloat16() * 100
    cache[-1] = torch.nan
    return {
        "x": torch.randn(rows, width),
        "gain": 2.0,
        "cache": cache,
        "slots": torch.randperm(len(cache) - 1)[:rows],
        "logits": torch.randn(rows, width),
        "counter": torch.zeros(1),
    }


def output_shape(rows, width):
    return {"ids": (rows,), "fp8": (rows, width), "int8": (rows, width)}


def reference(x, gain, cache, slots, logits):
    cache = cache.float()
    cache[slots] = cache[slots] / 64 + x
    masked = logits.masked_fill(x < 0, -torch.inf)
    return {
        "ids": x.argmax(1) + 1000,
        "fp8": x * gain,
        "int8": (x * 16).round().long(),
        "cache": cache,
        "logits": masked,
    }
