"""How much memory this machine has free, and how much a model needs beside its weights."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from parity.errors import BadInput

BATCH_TOKENS = 4096
"""The padded size of a batch, which bounds the cache and the activations."""
GPU_LIMIT, HOST_LIMIT = "PARITY_GPU_MEMORY", "PARITY_HOST_MEMORY"
_PROMPT_TOKENS, _SCORED_TOKENS = 2100, 1024
_GPU_WORKSPACE = 768 * 2**20


def free_on_gpu(index: int) -> int:
    """Return the bytes that this process may still take on a GPU, within torch's own limit and the user's."""
    import torch

    free, total = torch.cuda.mem_get_info(index)
    used = torch.cuda.memory_allocated(index)
    allowed = min(int(torch.cuda.get_per_process_memory_fraction(index) * total), _limit(GPU_LIMIT) or total)
    return int(min(free + torch.cuda.memory_reserved(index), allowed) - used)


def free_on_host() -> int:
    """Return the bytes of host memory that are available, within a container's limit and the user's."""
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # there is no such file outside Linux, and it holds "max" without a limit
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()) - psutil.Process().memory_info().rss)
    return min(free, _limit(HOST_LIMIT) or free)


def _limit(variable: str) -> int | None:
    if not (text := os.environ.get(variable)):
        return None
    if not (size := re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())):
        raise BadInput(f"{variable} is '{text}', but must be a size such as 8GB or 7.5GiB.")
    return max(int(float(size[1]) * (1024 if size[3] else 1000) ** ("KMGT".index(size[2]) + 1)), 1)


def working_memory(config: Any, itemsize: int, on_gpu: bool) -> int:
    """Estimate the bytes for one batch's cache and its largest step: the MLP, the attention scores or the logits."""

    values = config.to_dict()  # an attribute that differs between layers cannot be read from the config itself

    def size(name: str, default: int) -> int:
        return (
            value if isinstance(value := values.get(config.attribute_map.get(name, name)), int) and value else default
        )

    hidden, heads = size("hidden_size", 0), size("num_attention_heads", 1)
    keys = size("num_key_value_heads", heads) * size("head_dim", hidden // heads)
    cache = BATCH_TOKENS * 2 * keys * size("num_hidden_layers", 0)
    mlp = BATCH_TOKENS * (3 * size("intermediate_size", 4 * hidden) + 4 * hidden)
    scores = 3 * heads * _PROMPT_TOKENS**2 if on_gpu else 0
    logits = 2 * _SCORED_TOKENS * size("vocab_size", 0)
    return itemsize * (cache + max(mlp, scores, logits)) + _GPU_WORKSPACE * on_gpu


def in_gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{max(size, 0) / 1e6:.3g} MB"
