"""Choosing the prompts on which faults are simulated, from those that failed."""

from dataclasses import dataclass

import numpy as np

from parity.explain.recorded_run import RecordedRun
from parity.explain.simulation.simulator import sequence_to_simulate
from parity.reference.replay import select_sequences

_SHORT, _SLIGHTLY_LONGER = 340, 1.25
_SCREEN_WORK, _FIT_WORK = 6e9, 4e10
"""Parameters times tokens, for one pass that screens a fault and for one that fits it."""
_FEWEST_SCREENED, _MOST_FITTED = 50, 1000
_WEAK, _CONCLUSIVE = 3, 30
"""An error in short prompts, as a multiple of the noise: too weak to screen faults on, and enough by itself."""


@dataclass(frozen=True, slots=True)
class PromptSamples:
    screening: list[int]
    fitting: list[int]
    is_long: bool
    """Only long prompts show the error clearly, so each pass is dear."""


def choose_samples(run: RecordedRun, parameters: int) -> PromptSamples:
    """Prefer short prompts, and add a long one if its error is much larger than theirs."""
    spans = run.errors.spans
    sequences = {index: sequence_to_simulate(run, index) for index in spans}
    short = [index for index in spans if len(sequences[index].ids) <= _SHORT]
    worth = np.zeros(len(run.oracle.top_ids))
    worth[run.errors.lines] = np.nan_to_num(run.ratios)

    def best(indices: list[int], tokens: float) -> list[int]:
        chosen = select_sequences([sequences[index] for index in indices], int(tokens), worth)
        return [index for index in indices if any(sequences[index] is each for each in chosen)]

    failed_short = [index for index in short if index in run.failed]
    in_short = run.ratio(np.isin(run.errors.prompts, failed_short))
    worse = [index for index in run.failed if index not in short and run.ratio(spans[index]) > 2 * in_short]
    worst = max((run.ratio(spans[index]) for index in worse), default=0)
    clear = [index for index in worse if run.ratio(spans[index]) >= min(worst / 2, _CONCLUSIVE)]
    long = sorted(clear, key=lambda index: len(sequences[index].ids))
    if long and in_short < _WEAK:
        # The shortest may reach the fault only in decoding. A slightly longer prompt shows what prefill does there too.
        reach, prompts = len(sequences[long[0]].ids), run.oracle.golden.prompts
        long.sort(key=lambda index: not reach <= len(prompts[index].prompt_ids) <= _SLIGHTLY_LONGER * reach)
        room = max(_FIT_WORK / parameters / len(sequences[long[0]].ids), 1)
        return PromptSamples(long[:1], long[: int(min(room, 2))] + best(short, _FEWEST_SCREENED), is_long=True)
    # A slight fault takes more positions to see than the prompts that it happened to fail.
    fitting = best(failed_short if in_short >= _WEAK else short, np.clip(_FIT_WORK / parameters, _SHORT, _MOST_FITTED))
    screening = best(failed_short, np.clip(_SCREEN_WORK / parameters, _FEWEST_SCREENED, _SHORT))
    more = long[:1] if in_short < _CONCLUSIVE else []
    return PromptSamples(screening, sorted({*fitting, *screening, *more}), is_long=False)
