"""What a pass says it would have caught, it catches when the fault is really planted at that size."""

import itertools
import json

import pytest

from parity.judge.verdict import judge
from parity.run.measure import LoadedTarget
from parity.store.records.changes import first_difference
from parity.store.records.row import Target
from parity.store.records.trace import Output, Trace
from parity.store.workspace.root import Workspace
from parity.store.workspace.rows import read_job
from testkit.planted import Planted
from testkit.statements import planted_as_stated
from tests.support.team import ROW

BLOCKS = list(itertools.product(range(3), ["attention", "mlp"]))


def decoded(oracle, model, logprobs):
    """The case `short` up to each prompt's first other token, and then once more from there."""
    prompts = oracle.golden.prompts
    trace = Trace([index for index, prompt in enumerate(prompts) if prompt.case == "short"])
    done = dict.fromkeys(trace.asked, 0)
    for _ in range(2):
        rest = {index: prompts[index].ids[at:] for index, at in done.items() if at < len(prompts[index].ids)}
        requests = [
            {"ids": prompts[index].prompt_ids + prompts[index].ids[: done[index]], "max_new_tokens": len(expected)}
            for index, expected in rest.items()
        ]
        for index, reply in zip(rest, model.generate(requests, logprobs, []) if rest else [], strict=True):
            output = Output.of(reply["ids"], reply["logprobs"], logprobs)
            output = output.head(first_difference(rest[index], output.ids) + 1)
            trace.outputs[index] = trace.outputs[index].then(output) if done[index] else output
            done[index] += len(output.ids)
    return trace


@pytest.mark.parametrize(("dtype", "logprobs"), [("bfloat16", 10), ("bfloat16", 1), ("float32", 10)])
def test_every_stated_fault_fails_in_both_directions_and_in_every_block(bench_template, dtype, logprobs):
    team, folder = bench_template
    workspace = Workspace(team.root)
    oracle = LoadedTarget.load(read_job(workspace, ROW, "cpu")).oracle

    def judged(fault):
        return judge(oracle, Target("command", "cpu", dtype), decoded(oracle, Planted(folder, dtype, fault), logprobs))

    correct = judged(None)
    assert {"rope-theta", "block", "attention-scale", "logit-scale"} <= {each.fault for each in correct.would_catch}
    faults = planted_as_stated(correct, json.loads((folder / "config.json").read_text()), BLOCKS)
    assert [fault for fault in faults if not judged(fault).problems] == []
