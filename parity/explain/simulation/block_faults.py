"""Finding the block that is wrong. One backward pass of the error scores thousands of regions at once."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from parity.explain.simulation.fault import SimulatedFault
from parity.explain.simulation.simulator import FaultSimulator
from parity.judge.known_faults import ATTENTION_SCALE, known_fault
from parity.reference import architecture, faults
from parity.reference.architecture import Block
from parity.reference.patching import Edit, ModelChange, applied, on_input, on_output
from parity.reference.quantization.rounding import to_integers
from parity.reference.replay import ReplayBatch
from parity.store.host.console import progress
from parity.store.records.oracle import Floats

_PROBES = 3
"""Backward passes of random errors, which measure how large each region's score gets by chance."""
_WIDTHS = (16, 32, 64, 128, 256)
_TAILS = (1, 2, 4, 8, 16, 32, 64, 128)
_BEST = {"whole": 2, "heads": 3, "tail": 3, "inputs": 3, "outputs": 1, "scores": 2, "int4": 1, "activation": 1}
_MORE = 12


class _Region(NamedTuple):
    block: Block
    family: str
    start: int = 0
    stop: int = 0


class BlockRanking:
    """The faults within a single block, ranked by how well each lines up with the error."""

    def __init__(self, simulator: FaultSimulator) -> None:
        draw = np.random.default_rng(0)
        errors = [simulator.observed, *(draw.standard_normal(simulator.observed.shape) for _ in range(_PROBES))]
        errors = [simulator.centred(each) / simulator.spread for each in errors]
        totals: dict[_Region, float] = defaultdict(float)
        chance: dict[_Region, float] = defaultdict(float)
        self._model, self._swaps = simulator.model, _swaps(simulator.model)
        for batch in progress(simulator.replay.batches, "scoring each block: batch"):
            rows = np.searchsorted(simulator.replay.lines, batch.lines)
            for probe, scores in enumerate(_scores(simulator, batch, self._swaps, [each[rows] for each in errors])):
                for found, by_token in scores:
                    sums = (by_token**2).sum(0) if probe else by_token.sum(0)
                    for region, value in zip(found, sums.tolist(), strict=True):
                        (chance if probe else totals)[region] += value / (_PROBES if probe else 1)
        self._slopes = {each: totals[each] / chance[each] for each in totals if chance[each] > 0}
        self._ranked = sorted(self._slopes, key=lambda each: -totals[each] * self._slopes[each])

    def likeliest(self) -> list[SimulatedFault]:
        """Return the few faults that are most worth simulating, likeliest first."""
        room, chosen = dict(_BEST), []
        for region in self._ranked:
            if room[region.family]:
                room[region.family] -= 1
                chosen.append(self._fault(region))
        return chosen

    def within(self, name: str | None) -> list[SimulatedFault]:
        """Return more of the faults in the block of this name."""
        return [self._fault(region) for region in self._ranked if region.block.name == name][:_MORE]

    def layers(self) -> list[int]:
        """Return the layers' numbers, likeliest first."""
        return list(dict.fromkeys(region.block.layer for region in self._ranked))

    def _fault(self, region: _Region) -> SimulatedFault:
        return _fault(self._model, region, self._slopes[region], self._swaps)


def scaled_block(block: Block, change: float) -> SimulatedFault:
    """Return the fault that a block's fingerprint stands for, starting at a relative `change`."""
    words, scaled = known_fault(block.name).describe, partial(faults.block_scale, block)
    return SimulatedFault("layer", words, lambda size: scaled(1 + size), size=max(change, -1), where=block.name)


def _swaps(model: Any) -> dict[str, ModelChange]:
    is_gelu = "gelu" in "".join(type(each).__name__ for each in architecture.activations(model)).lower()
    return {
        "scores": faults.attention_scale(model, 1.1),
        "int4": faults.rounded_weights(model, partial(to_integers, 4)),
        "activation": faults.activation(model, "silu" if is_gelu else "gelu"),
    }


def _within(change: ModelChange, block: Block) -> ModelChange:
    inside = set(block.module.modules())
    return ModelChange([edit for edit in change.edits if edit[0] in inside], block.layer)


class _BlockRecorder:
    """Records one block's inputs and outputs, and how each substitute computation would change its output."""

    def __init__(self, block: Block, swaps: dict[str, ModelChange]) -> None:
        self.block, self._forward = block, block.module.forward
        own = {name: _within(change, block) for name, change in swaps.items()}
        self._swaps = {name: change for name, change in own.items() if change}
        self.kept: dict[str, Tensor] = {}
        self.shifts: dict[str, Tensor] = {}

    def edits(self) -> list[Edit]:
        inner = [] if self.block.projection is None else [on_input(self.block.projection, self._keep)]
        # Scaling the whole output before a norm does nothing, so that is scored after it.
        after = [] if self.block.norm_after is None else [on_output(self.block.norm_after, self._keep_normalized)]
        return [*inner, *after, (self.block.module, "forward", self._run)]

    def _keep_normalized(self, states: Tensor) -> Tensor:
        return self.kept.setdefault("normalized", states)

    def _keep(self, states: Tensor) -> Tensor:
        return self.kept.setdefault("inputs", states) if torch.is_grad_enabled() else states

    def _run(self, *arguments: Any, **named: Any) -> Any:
        output = self._forward(*arguments, **named)
        states = self.kept["outputs"] = architecture.first_tensor(output)
        for name, swap in self._swaps.items():
            with torch.no_grad(), applied(swap.edits):
                self.shifts[name] = architecture.first_tensor(self._forward(*arguments, **named)) - states
        return output


_Scores = list[tuple[list[_Region], Tensor]]
"""Places, with a column for each and a row for each token."""


def _scores(
    simulator: FaultSimulator, batch: ReplayBatch, swaps: dict[str, ModelChange], errors: list[Floats]
) -> Iterator[_Scores]:
    model = simulator.model
    recorders = [_BlockRecorder(block, swaps) for block in architecture.blocks(model)]
    tracked = on_output(model.get_input_embeddings(), lambda states: states.detach().requires_grad_())
    with torch.enable_grad():
        logits = simulator.replay.batch_logits(
            batch, [tracked, *(edit for recorder in recorders for edit in recorder.edits())]
        )
    kept = [(recorder, side, states) for recorder in recorders for side, states in recorder.kept.items()]
    for error in errors:
        weights = torch.tensor(error, dtype=logits.dtype, device=logits.device)
        gradients = torch.autograd.grad(logits, [states for *_, states in kept], weights, retain_graph=True)
        scores: _Scores = []
        for (recorder, side, states), gradient in zip(kept, gradients, strict=True):
            found = list(_windows(model, recorder.block, side, states.shape[-1]))
            sums = torch.nn.functional.pad((states.detach() * gradient).flatten(0, -2).double().cumsum(1), (1, 0))
            scores.append((found, sums[:, [each.stop for each in found]] - sums[:, [each.start for each in found]]))
            for name, shift in recorder.shifts.items() if side == "outputs" else ():
                scores.append(([_Region(recorder.block, name)], (shift * gradient).sum(-1).reshape(-1, 1)))
        yield scores


def _windows(model: Any, block: Block, side: str, width: int) -> Iterator[_Region]:
    if side == ("outputs" if block.norm_after is None else "normalized"):
        yield _Region(block, "whole", 0, width)
    if side == "normalized":
        return
    if side == "outputs":
        yield from (_Region(block, "outputs", width - tail, width) for tail in _TAILS if tail < width)
        return
    yield from (_Region(block, "tail", width - tail, width) for tail in _TAILS if tail < width)
    sizes, family = [size for size in (*_WIDTHS, width // 2) if 0 < size < width], "inputs"
    if block.kind == "attention":
        sizes, family = sorted({width // count for count in architecture.head_counts(model)} - {0, width}), "heads"
    yield from (_Region(block, family, at, at + size) for size in sizes for at in range(0, width - size + 1, size))


def _fault(model: Any, region: _Region, slope: float, swaps: dict[str, ModelChange]) -> SimulatedFault:
    block, family, start, stop = region
    if family == "whole":
        return scaled_block(block, slope)
    if family == "scores":

        def scores(size: float) -> ModelChange:
            return _within(faults.attention_scale(model, 1 + size), block)

        def words(size: float) -> str:
            return f"{ATTENTION_SCALE.describe(size)} in {block.name} alone"

        return SimulatedFault("layer", words, scores, size=max(slope / 10, -0.9), where=block.name)
    if family in swaps:
        wrong = "has its weights rounded to about 4 bits" if family == "int4" else "has the wrong activation"
        change = _within(swaps[family], block)
        return SimulatedFault(
            "layer", lambda _: f"{block.name} {wrong}", lambda _: change, where=block.name, is_rounding=family == "int4"
        )
    part = f"{'outputs' if family == 'outputs' else 'inputs'} {start} to {stop - 1} of the last product of {block.name}"
    if block.kind == "attention" and family != "outputs" and stop - start == _head_size(model, block):
        part = f"the values of head {start // (stop - start)} of {block.name}"
    scale = faults.outputs_scale if family == "outputs" else faults.inputs_scale
    return SimulatedFault(
        "layer",
        lambda size: f"{part} are dropped" if size < -0.85 else f"{part} are scaled by about {1 + size:.2g}",
        lambda size: scale(block, slice(start, stop), 1 + size),
        size=-1 if slope < -0.3 else slope,
        sizes=(-2, 1e6),
        where=block.name,
    )


def _head_size(model: Any, block: Block) -> int:
    inputs: int = block.projection.weight.shape[0 if architecture.is_transposed(block.projection) else 1]
    return inputs // architecture.head_counts(model)[0]
