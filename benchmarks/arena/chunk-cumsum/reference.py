"""steps = softplus(dt + bias), and decay is the running sum of steps x rate. A short chunk is padded with zeros."""

from itertools import pairwise

import torch


def inputs(tokens, heads, chunk):
    starts = torch.arange(0, tokens + 1, chunk, dtype=torch.int32)
    dt, rate, bias = torch.randn(tokens, heads), -torch.rand(heads), torch.randn(heads)
    return {"dt": dt, "rate": rate, "bias": bias, "starts": starts, "chunk": chunk}


def output_shape(tokens, heads, chunk):
    return dict.fromkeys(("decay", "steps"), (heads, tokens // chunk, chunk))


def reference(dt, rate, bias, starts, chunk):
    steps = torch.zeros(len(rate), len(starts) - 1, chunk)
    for index, (start, end) in enumerate(pairwise(starts.tolist())):
        steps[:, index, : end - start] = torch.nn.functional.softplus(dt[start:end] + bias).T
    return {"decay": (steps * rate[:, None, None]).cumsum(2), "steps": steps}
