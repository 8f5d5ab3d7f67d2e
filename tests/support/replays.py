"""Outputs made from an oracle's own arrays, right or spoiled, with no model."""

import numpy as np

from parity.judge.verdict import judge
from parity.store.records.changes import first_difference
from parity.store.records.row import Target
from parity.store.records.trace import Output, Trace
from testkit.rounding import with_fewer


def replayed(oracle, dtype="float32", scale=1.0, renormalized=True, run=-1):
    """Each prompt's output with the reference's own rounding in `dtype`, and its logits multiplied by `scale`."""
    if not oracle.has_floats:
        return [Output.of(prompt.ids) for prompt in oracle.golden.prompts]
    plain = np.minimum(oracle.top_logprobs + np.nan_to_num(oracle.noise[dtype][run]), 0).astype(np.float64)
    logprobs = scale * plain
    if renormalized and scale != 1:
        # The rest of the probability is taken to lie three nats below the last candidate.
        rest = np.maximum(1 - np.exp(plain).sum(axis=1), 0) * np.exp((scale - 1) * (plain[:, -1] - 3))
        logprobs -= np.log(np.exp(logprobs).sum(axis=1) + rest)[:, None]
    order = np.argsort(-logprobs, axis=1, kind="stable")
    ids, values = (np.take_along_axis(each, order, axis=1) for each in (oracle.top_ids, logprobs.astype(np.float32)))
    return [Output(ids[span, 0].tolist(), ids[span], values[span]) for span in oracle.spans]


def trace_of(oracle, outputs, logprobs=10, reprompts=None):
    """Without `reprompts` every position is judged, as for an engine that can be steered."""
    trace = Trace(list(range(len(outputs))))
    for index, (prompt, output) in enumerate(zip(oracle.golden.prompts, outputs, strict=True)):
        judged = len(output.ids) if reprompts is None else 0
        for _ in range(0 if reprompts is None else reprompts + 1):
            judged += first_difference(prompt.ids[judged:], output.ids[judged:]) + 1
        trace.outputs[index] = with_fewer(output.head(judged), logprobs)
    return trace


def judged(oracle, outputs, dtype="bfloat16", logprobs=10, reprompts=None, engine="command", **settings):
    target = Target(engine, "cpu", dtype, logprobs=logprobs > 0, reprompts=reprompts, **settings)
    trace = trace_of(oracle, outputs, logprobs, reprompts)
    return judge(oracle, target, trace, needs_logprobs=oracle.has_floats)


def verdict(judgement):
    return "fail" if judgement.problems else "inconclusive" if judgement.inconclusive else "pass"
