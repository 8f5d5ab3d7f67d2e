"""The length at which an error begins, and what that length suggests."""

from dataclasses import dataclass

import numpy as np

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun, ratio_limit
from parity.store.records import edges
from parity.store.records.judgement import CauseName

_FEWEST_RIGHT = 16
_BY_EDGE: dict[str, CauseName] = {
    edges.SLIDING_WINDOW: "sliding-window",
    edges.ATTENTION_CHUNK: "sliding-window",
    edges.ROPE_SWITCH: "rope-scaling",
    edges.ROPE_SCALING: "rope-scaling",
}
_EDGE_SLACK = 2
_ABRUPT = 3
"""An error begins abruptly if it is at once this many times its limit. One that grows crosses the limit by little."""


@dataclass(frozen=True, slots=True)
class Onset:
    """The engine is right where it attends to `right` tokens, and wrong where it attends to `wrong`."""

    right: int
    wrong: int
    prompt: int
    """A prompt that is wrong at that length."""
    excess: float
    """The error there, as a multiple of its limit."""
    in_prefill: bool
    """Whether a request's first token is wrong, as far as is known."""
    in_decoding: bool = True
    is_bisected: bool = False

    @property
    def where(self) -> str:
        if self.is_exact:
            return f"beyond {self.right} tokens"
        return f"from a length between {self.right + 1} and {self.wrong} tokens"

    @property
    def is_exact(self) -> bool:
        return self.wrong == self.right + 1

    @property
    def evidence(self) -> str:
        source = f"asked again with the start of prompt {self.prompt}, the engine" if self.is_bisected else "the engine"
        phase = (
            "" if self.in_prefill == self.in_decoding else f" in {'prefill' if self.in_prefill else 'decoding'} only"
        )
        return (
            f"{source} is right at a length of {self.right} tokens, "
            f"and uses {self.excess:.0%} of its limit at {self.wrong}{phase}"
        )

    def usual_lengths(self) -> list[int]:
        """Return the powers of two after which the error could begin, longest first. A slight one shows late."""
        return [2**power for power in range(20, 3, -1) if self.right / 2 <= 2**power < self.wrong]

    def cause(self, model_edges: list[edges.Edge]) -> Cause | None:
        """Return what the length shows, if the error begins abruptly there."""
        if not self.is_exact or self.excess < _ABRUPT:
            return None
        summary = f"the engine goes wrong only {self.where}"
        near = [each for each in model_edges if each.kind in _BY_EDGE and abs(each.length - self.right) <= _EDGE_SLACK]
        names = {_BY_EDGE[edge.kind] for edge in near}
        if not self.in_decoding and not any(edge.kind == edges.ROPE_SWITCH for edge in near):
            names.add("chunked-prefill")
        if len(names) > 1:
            return None
        if near:
            summary += f", which is at {near[0]}"
        elif names:
            summary = f"a prefill of more than {self.right} tokens is wrong, and decoding past that length is right"
        return Cause(names.pop() if names else "kv-boundary", summary, self.evidence, self.where)


def onset_of(run: RecordedRun) -> Onset | None:
    """Return the lengths between which the run's error begins, or None if short sequences have it too."""
    excess = np.nan_to_num(run.ratios) / ratio_limit(run.noise, 1)
    wrong = np.flatnonzero(run.failed_positions & run.comparable & (excess > 1))
    if not wrong.size:
        return None
    first = wrong[np.lexsort((-excess[wrong], run.lengths[wrong]))[0]]
    shorter = run.lengths < run.lengths[first]
    if shorter.sum() < _FEWEST_RIGHT or not run.is_clean(shorter):
        return None
    prompts, positions = run.errors.prompts.tolist(), run.errors.positions.tolist()
    in_prefill = any(positions[at] in (0, *run.outputs[prompts[at]].restarts) for at in wrong)
    right = int(run.lengths[shorter].max())
    return Onset(right, int(run.lengths[first]), prompts[first], float(excess[first]), in_prefill)
