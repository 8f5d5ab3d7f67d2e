"""Taking fingerprints: how the oracle's log-probabilities move under each of several known faults."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from parity.judge.known_faults import CONSTANTS, INT8, KnownFault
from parity.judge.noise import centre
from parity.reference import architecture, faults
from parity.reference.patching import ModelChange
from parity.reference.quantization.rounding import to_integers
from parity.reference.replay import Replay, select_sequences, sequence_of
from parity.reference.routing import fixed_routing
from parity.store.host.console import progress
from parity.store.records.oracle import Fingerprints, Floats, Oracle

_FEWEST_TOKENS, _MOST_TOKENS = 256, 800
_CPU_WORK = 1.4e13
"""Parameters times tokens times fingerprints: what a CPU is asked to do, between the two bounds on tokens."""
_POSITIONS_PER_PROMPT = 64
_CLEAR_OF_NOISE = 10
_LONG_PROMPT = range(2048, 2304)
"""One prompt of such a length gets the constants' fingerprints too. Those of all blocks would take minutes there."""
_BLOCK_PROBE = 1.05
PROBES = {fault: fault.probe for fault in CONSTANTS if fault.probe}


def take_fingerprints(model: Any, oracle: Oracle, only: Collection[str] | None) -> Fingerprints | None:
    """Return the effect of each known fault, or None if no fault moves this model beyond rounding.

    `only` holds the names of the faults that are wanted, or patterns such as `layers.*`.
    """
    changes = _faults_with_sizes(model)
    if only is not None:
        changes = {name: each for name, each in changes.items() if any(fnmatchcase(name, wanted) for wanted in only)}
    if not changes:
        return None
    tokens = _MOST_TOKENS
    if model.device.type == "cpu":
        work = model.num_parameters(exclude_embeddings=True) * len(changes)
        tokens = int(np.clip(_CPU_WORK / work, _FEWEST_TOKENS, _MOST_TOKENS))
    sequences = [sequence_of(oracle, index, _POSITIONS_PER_PROMPT) for index in range(len(oracle.spans))]
    chosen = select_sequences(sequences, tokens)
    replay = Replay(model, oracle.top_ids, chosen, packed=True)
    rounding = centre(replay.unchanged() - oracle.top_logprobs[replay.lines]).std()
    slopes, with_same_experts = {}, fixed_routing(replay)
    for name in progress(list(changes), "taking fingerprints"):
        change, size = changes[name]
        # Scaling a block whose output is normalized changes nothing, and leaves only rounding.
        if (effect := centre(replay.effect(with_same_experts(change)))).std() > _CLEAR_OF_NOISE * rounding:
            slopes[name] = np.zeros(oracle.top_ids.shape)
            slopes[name][replay.lines] = effect / size
    if not slopes:
        return None
    lines = replay.lines
    long = [each for each in sequences if len(each.ids) in _LONG_PROMPT and each not in chosen]
    constants = {fault.name: changes[fault.name] for fault in CONSTANTS if fault.name in slopes}
    if long and constants:
        replay = Replay(model, oracle.top_ids, long[:1])
        for name, slope in slopes_along(replay, replay.logits(), constants).items():
            slopes[name][replay.lines] = slope
        lines = np.union1d(lines, replay.lines)
    return Fingerprints(list(slopes), lines, np.stack([slope[lines] for slope in slopes.values()]))


def slopes_along(replay: Replay, logits: Floats, changes: dict[str, tuple[ModelChange, float]]) -> dict[str, Floats]:
    """Return how far a change of 100% moves a replay's `logits`, without holding any layer's output."""
    with_same_experts = fixed_routing(replay)
    slopes = {}
    for name in progress(list(changes), "taking fingerprints"):
        change, size = changes[name]
        slopes[name] = centre(replay.logits(with_same_experts(change)) - logits) / size
    return slopes


def probes(model: Any, factors: Mapping[KnownFault, float]) -> dict[str, tuple[ModelChange, float]]:
    """Return the change that multiplies each constant that the model has by its factor, and the slope of that."""
    changes = {fault: faults.PLANT[fault](model, factor) for fault, factor in factors.items()}
    return {fault.name: (change, fault.slope_of(factors[fault])) for fault, change in changes.items() if change}


def _faults_with_sizes(model: Any) -> dict[str, tuple[ModelChange, float]]:
    changes = probes(model, PROBES)
    if rounded := faults.rounded_weights(model, partial(to_integers, 8)):
        changes[INT8.name] = rounded, 1.0
    for block in architecture.blocks(model):
        changes[block.name] = faults.block_scale(block, _BLOCK_PROBE), _BLOCK_PROBE - 1
    return changes
