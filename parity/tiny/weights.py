"""Choosing how each of a tiny model's tensors is drawn.

transformers' own initial weights make a model that repeats one token, and in which most blocks hardly matter. These
keep every product's output near the size of its input, so that a fault anywhere reaches the logits.
"""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from parity.schema.recipe import IntegerTensor, RandomTensor

LOGIT_STD = 2.4
BLOCK_GAIN = 0.3
"""The size of a block's output, beside an input of size 1."""

WRITES_BLOCK_OUTPUT = re.compile(
    r"(o_proj|out_proj|down_proj|output_linear|w2|c_proj|dense_4h_to_h|fc2|fc_out|attention\.dense)(\.weight)?$"
)
# The mean and standard deviation. Those of recurrent blocks give some heads a long memory, as in a trained model.
_BY_NAME = {"A_log": (-2.5, 1.5), "dt_bias": (-2.0, 1.0), "dt_proj.bias": (-2.0, 1.0), "sinks": (1.0, 1.0)}
_LARGEST = 6e4
"""It stands for an infinite bound, and fits float16."""

Draws = dict[str, RandomTensor]


def choose_draws(model: Any) -> Draws:
    """Return a distribution for each floating-point tensor of a freshly initialized model, by its name in memory."""
    hidden = model.get_output_embeddings().weight.shape[-1]
    draws: Draws = {}
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and id(tensor) not in seen:  # a tied head is drawn once, as the embeddings
            seen.add(id(tensor))
            draws[name] = _draw(model, name, tensor.detach(), hidden)
    return draws


def _draw(model: Any, name: str, tensor: Any, hidden: int) -> RandomTensor:
    shape, module = tuple(tensor.shape), model.get_submodule(name.rpartition(".")[0])
    if known := next((values for ending, values in _BY_NAME.items() if name.endswith(ending)), None):
        return RandomTensor(shape, std=known[1], mean=known[0])
    if tensor.ndim == 2 and (isinstance(module, nn.Embedding) or module is model.get_output_embeddings()):
        return RandomTensor(shape, _short(LOGIT_STD / math.sqrt(hidden)))
    is_norm = "norm" in type(module).__name__.lower()
    if tensor.ndim < 2 or is_norm or "bias" in name.rpartition(".")[2]:
        first = float(tensor.flatten()[0]) if tensor.numel() else 0.0
        constant = first if bool((tensor == first).all()) else 0.0
        return RandomTensor(shape, 0.1, mean=_short(max(-_LARGEST, min(constant, _LARGEST))))
    writes_output = bool(WRITES_BLOCK_OUTPUT.search(name))
    gain = BLOCK_GAIN if writes_output else 1.0
    return RandomTensor(shape, _short(gain / math.sqrt(_inputs(module, shape, hidden, writes_output))))


def _inputs(module: Any, shape: tuple[int, ...], hidden: int, writes_output: bool) -> int:
    """Return how many inputs each output of a product sums."""
    if type(module).__name__ == "Conv1D":  # GPT-2's name for a linear module that is stored transposed
        return shape[0]
    if len(shape) == 3 and not hasattr(module, "kernel_size"):  # experts, which are stored either way round
        if hidden not in shape[1:]:
            return shape[2]
        return shape[1] * shape[2] // hidden if writes_output else hidden
    return max(math.prod(shape[1:]), 1)


def _short(value: float) -> float:
    return float(f"{value:.3g}")


def as_saved(model: Any, draws: Draws) -> dict[str, RandomTensor | IntegerTensor]:
    """Return the tensors under the names and shapes of a published checkpoint, and overwrite the model's weights.

    transformers renames, splits and joins tensors as it saves them. To follow that, each is filled with its own number.
    """
    state, in_order = model.state_dict(), list(draws.values())
    for number, name in enumerate(draws):
        state[name].fill_(number)
    for name, table in state.items():
        if name.endswith("tid2eid"):  # DeepSeek-V4 looks up each token's experts, and starts with expert 0 for all
            experts = model.get_submodule(name.rpartition(".")[0]).weight.shape[0]
            table.copy_(torch.arange(table.numel()).remainder(2 * experts - 1).add(1).remainder(experts).view_as(table))
    with tempfile.TemporaryDirectory(prefix="parity-") as scratch:
        model.save_pretrained(scratch)
        saved = load_file(Path(scratch, "model.safetensors"))
    tensors: dict[str, RandomTensor | IntegerTensor] = {}
    for name, tensor in sorted(saved.items()):
        if tensor.is_floating_point():
            draw = in_order[int(tensor.min()) if tensor.numel() else 0]
            tensors[name] = RandomTensor(tuple(tensor.shape), draw.std, draw.mean, draw.either_side)
        else:
            tensors[name] = IntegerTensor(tuple(tensor.shape), _one_period(tensor.long().flatten().tolist()))
    return tensors


def _one_period(values: list[int]) -> list[int]:
    """Return the shortest start of a list that gives all of it when it is repeated."""
    periods = (length for length in range(1, 64) if values[length:] == values[:-length])
    return values[: next(periods, len(values))]
