"""Taking fingerprints: how the oracle's log-probabilities move under each of several known faults."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from parity.host.console import progress
from parity.judge.noise import centre
from parity.reference import anatomy, faults
from parity.reference.faults import ModelChange
from parity.reference.replay import Replay, passage, within
from parity.schema.oracle import Fingerprints, Floats, Oracle

_FEWEST_TOKENS, _MOST_TOKENS = 256, 800
_CPU_WORK = 1.4e13
"""Parameters times tokens times fingerprints: what a CPU is asked to do, between the two bounds on tokens."""
_POSITIONS_PER_PROMPT = 64
_CLEAR_OF_NOISE = 10


def errors_along(model: Any, oracle: Oracle, indices: Sequence[int]) -> Floats:
    """Return the model's error against the oracle as [position, candidate], with NaN outside these prompts."""
    errors = np.full(oracle.top_logprobs.shape, np.nan)
    if indices:
        replay = Replay(model, oracle.top_ids, [passage(oracle, index) for index in indices])
        errors[replay.lines] = replay.logprobs() - oracle.top_logprobs[replay.lines]
    return np.where(np.isfinite(errors).all(axis=1, keepdims=True), errors, np.nan)


def take_fingerprints(model: Any, oracle: Oracle) -> Fingerprints | None:
    """Return the effect of each known fault, or None if no fault moves this model beyond rounding."""
    steps = _steps(model)
    tokens = _MOST_TOKENS
    if model.device.type == "cpu":
        work = model.num_parameters(exclude_embeddings=True) * max(len(steps), 1)
        tokens = int(np.clip(_CPU_WORK / work, _FEWEST_TOKENS, _MOST_TOKENS))
    passages = (passage(oracle, index, _POSITIONS_PER_PROMPT) for index in range(len(oracle.spans)))
    replay = Replay(model, oracle.top_ids, within(passages, tokens))
    rounding = centre(replay.unchanged() - oracle.top_logprobs[replay.lines]).std()
    slopes = {}
    for name in progress(list(steps), "taking fingerprints"):
        change, size = steps[name]
        # Scaling a block whose output is normalized changes nothing, and leaves only rounding.
        if (effect := centre(replay.effect(change))).std() > _CLEAR_OF_NOISE * rounding:
            slopes[name] = effect / size
    return Fingerprints(list(slopes), replay.lines, np.stack(list(slopes.values()))) if slopes else None


def _steps(model: Any) -> dict[str, tuple[ModelChange, float]]:
    """Return each fault with a size that is small enough for a linear effect and far above float32's rounding."""
    steps = {
        "rope-theta": (faults.rope_theta(model, 1.1), math.log(1.1)),
        "norm-epsilon": (faults.norm_epsilon(model, 10), 9.0),
        "attention-scale": (faults.attention_scale(model, 1.02), 0.02),
        "int8-weights": (faults.rounded_weights(model, partial(faults.to_integers, 8)), 1.0),
    }
    steps |= {block.name: (faults.block_scale(block, 1.05), 0.05) for block in anatomy.blocks(model)}
    return {name: step for name, step in steps.items() if step[0]}
