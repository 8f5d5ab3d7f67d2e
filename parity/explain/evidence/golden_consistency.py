"""Finding a golden or an anchor that is itself wrong, from the oracle's stored log-probabilities."""

from collections.abc import Iterator

import numpy as np

from parity.explain.causes import Cause
from parity.explain.recorded_run import RecordedRun
from parity.judge.divergence import TIE


def contradictions(run: RecordedRun, path: str) -> Iterator[Cause]:
    """Yield a cause if the oracle's own log-probabilities contradict the golden or the anchor."""
    oracle = run.oracle
    for index, prompt in enumerate(oracle.golden.prompts if oracle.has_floats else ()):
        span = oracle.spans[index]
        best = oracle.top_logprobs[span] >= oracle.top_logprobs[span, :1] - TIE
        agrees = (best & (oracle.top_ids[span] == np.array(prompt.ids)[:, None])).any(axis=1)
        if not agrees.all():
            evidence = f"its ID at prompt {index}, position {agrees.argmin()} is not the best of its log-probabilities"
            yield Cause("artifact", "the oracle contradicts itself, as if edited", evidence, path, "anchor")
            return
    if run.judgement.against == "anchor" and oracle.has_floats and not run.beyond_rounding:
        for result in run.judgement.prompts:
            if clear := next((each for each in result.divergences if run.rounding_explains(each) is False), None):
                where = f"prompt {result.index}, position {clear.position}"
                evidence = f"the engine passes every check against the oracle, yet its token at {where} is no near-tie"
                yield Cause("artifact", "the anchor differs by more than rounding", evidence, where, "anchor")
                return
