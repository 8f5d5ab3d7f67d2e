"""Choosing how each of a tiny model's tensors is drawn, so that a fault anywhere reaches the logits.

transformers' own initial weights make a model that repeats one token, and in which most blocks hardly matter. These
keep every product's output near the size of its input. A config's multipliers can still silence a block or flatten
attention, so `Balancer` then scales the weights by what a short prompt shows. It applies only powers of two, so that
rounding on another machine leads to the same recipe.
"""

import math
import re
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from safetensors.torch import load_file
from torch import Tensor, nn

from parity.reference import architecture
from parity.reference.patching import applied, on_output
from parity.store.workspace.seeded import IntegerTensor, RandomTensor, draw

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
_PROMPT_TOKENS = 24
# The least and the most that are left as they are, and the aim for anything else.
_SCORE_STD = (0.5, 6.0, 1.5)
_BLOCK_SHARE = (0.04, math.inf, 0.25)
_LOGIT_STD = (LOGIT_STD / 1.5, LOGIT_STD * 1.5, LOGIT_STD)
_QUERIES = ("q_norm", "q_layernorm", "query_layernorm", "q_b_proj", "q_proj")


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


class Balancer:
    """Fills a model with its weights for seed 0, and changes `draws` together with the model."""

    def __init__(self, model: Any, draws: Draws) -> None:
        self._model, self.draws = model.eval().requires_grad_(False), dict(draws)
        self._state = model.state_dict()
        self._names = {module: name for name, module in model.named_modules()}
        vocabulary = min(model.get_input_embeddings().weight.shape[0], 200)
        self._ids = torch.tensor([[(3 + 37 * at) % vocabulary for at in range(_PROMPT_TOKENS)]])
        for name in draws:
            self._set(name)

    def balance(self) -> None:
        for block in architecture.blocks(self._model):
            if block.kind == "attention":
                self._balance_scores(block)
            elif multiplier := getattr(block.module, "ssm_in_multiplier", None):  # Falcon-H1's, which hide its state
                shrinks = multiplier * float(np.mean(self._model.config.ssm_multipliers))
                self._scale([f"{self._names[block.module]}.in_proj.weight"], _factor(shrinks, (0.5, 2.0, 1.0)))
            self._balance_output(block)
        self._balance_logits()

    def logits(self, use_cache: bool = False) -> Tensor:
        logits: Tensor = self._model(input_ids=self._ids, use_cache=use_cache).logits
        return logits

    def _balance_scores(self, block: architecture.Block) -> None:
        queries = next(filter(None, (getattr(block.module, name, None) for name in _QUERIES)), None)
        if f"{self._names.get(queries)}.weight" not in self.draws:
            return
        output = self._output_of(block.module)
        if isinstance(output, tuple) and len(output) > 1 and isinstance(output[1], Tensor) and output[1].ndim == 4:
            # The logarithm of a row of attention weights is its scores, less a constant.
            rows = output[1][0, :, -4:].flatten(0, 1)
            spread = float(np.mean([float(row[row > 0].log().std(correction=0)) for row in rows]))
            self._scale([f"{self._names[queries]}.weight"], _factor(spread, _SCORE_STD))

    def _balance_output(self, block: architecture.Block) -> None:
        layer = architecture.layers(self._model)[block.layer]
        whole = architecture.first_tensor(self._output_of(layer))
        with applied([on_output(block.last_module, torch.zeros_like)]):
            without = architecture.first_tensor(self._output_of(layer))
        prefix = self._names[block.last_module] + "."
        own = [name for name in self.draws if name.startswith(prefix)]
        writers = own if block.norm_after else [name for name in own if WRITES_BLOCK_OUTPUT.search(name)]
        self._scale(writers, _factor(float((whole - without).norm() / without.norm()), _BLOCK_SHARE))

    def _balance_logits(self) -> None:
        norms: list[str] = []
        hooks = [
            module.register_forward_hook(lambda *_, weight=f"{name}.weight": norms.append(weight))
            for module, name in self._names.items()
            if "norm" in type(module).__name__.lower() and f"{name}.weight" in self.draws
        ]
        self.logits()
        for hook in hooks:
            hook.remove()
        if norms:  # with mixed signs in the last norm, a tied head does not echo the input token
            self._set(norms[-1], mean=self.draws[norms[-1]].mean - 1, either_side=1.0)
            self._scale(norms[-1:], _factor(float(self.logits().std()), _LOGIT_STD))

    def _output_of(self, module: Any) -> Any:
        """Run the model as far as a module, and return its output. That of a module which text never reaches is 0."""

        def stop(_: Any, arguments: Any, output: Any) -> None:
            raise _OutputFound(output)

        with module.register_forward_hook(stop):
            try:
                self.logits()
            except _OutputFound as reached:
                return reached.args[0]
        return torch.zeros(1)

    def _scale(self, names: list[str], factor: float) -> None:
        for name in names if factor != 1 else ():
            old = self.draws[name]
            # A norm's gain starts at 1, whether its weight holds the gain or the gain less 1.
            mean = old.mean - 1 + factor if len(old.shape) == 1 and not old.either_side else old.mean
            self._set(name, std=old.std * factor, mean=mean, either_side=old.either_side * factor)

    def _set(self, name: str, **changes: float) -> None:
        self.draws[name] = replace(self.draws[name], **changes)
        if pieces := list(draw(self.draws[name], name, 0)):
            self._state[name].copy_(torch.from_numpy(np.concatenate(pieces)).view_as(self._state[name]))


class _OutputFound(Exception):
    """Ends a forward pass early."""


def _factor(found: float, bounds: tuple[float, float, float]) -> float:
    least, most, aim = bounds
    return 1.0 if least <= found <= most or not 0 < found < math.inf else 2.0 ** round(math.log2(aim / found))
