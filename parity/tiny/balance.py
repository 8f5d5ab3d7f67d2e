"""Scaling a tiny model's weights, by what a short prompt shows, until every block matters to the logits.

A config's multipliers suit its trained weights. With random ones they can silence a block, flatten attention or make
it pick a single key. Only powers of two are applied, so rounding on another machine leads to the same recipe.
"""

import math
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from parity.reference import architecture
from parity.reference.patching import applied, on_output
from parity.tiny.weights import LOGIT_STD, WRITES_BLOCK_OUTPUT, Draws
from parity.workspace.recipes import draw

_PROMPT_TOKENS = 24
# The least and the most that are left as they are, and the aim for anything else.
_SCORE_STD = (0.5, 6.0, 1.5)
_BLOCK_SHARE = (0.04, math.inf, 0.25)
_LOGIT_STD = (LOGIT_STD / 1.5, LOGIT_STD * 1.5, LOGIT_STD)
_QUERIES = ("q_norm", "q_layernorm", "query_layernorm", "q_b_proj", "q_proj")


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
