"""Which errors an explanation survives, and which it must not smooth away."""

import dataclasses
import json
import re

import numpy as np
import pytest

from parity.errors import CannotRun
from parity.explain.causes import Explanation
from parity.explain.explainer import Runners, find_causes
from parity.explain.recorded_run import RecordedRun
from parity.judge.verdict import judge
from parity.store.host.words import table
from parity.store.records.oracle import Ties
from parity.store.records.row import Target
from testkit.rounding import POSITIONS, World


def test_missing_evidence_is_noted_and_a_mistake_in_parity_is_raised():
    explanation = Explanation("row", "target", "receipt", "fail")
    with explanation.noting_errors("load the weights"):
        raise CannotRun("there are none.")
    with explanation.noting_errors("run the model"):
        json.loads("an error inside a library")
    assert [note.split()[2] for note in explanation.notes] == ["load", "run"]
    with pytest.raises(TypeError), explanation.noting_errors("count"):
        list(table(None))


def test_a_fault_that_flips_could_explain_at_every_position_keeps_its_direction():
    world = World()
    everywhere = Ties(np.full(POSITIONS, 0.3), np.ones(POSITIONS), np.ones(POSITIONS))
    oracle = dataclasses.replace(world.oracle, ties={"float16": everywhere})
    target = Target("command", "cpu", "float16")
    trace = world.trace(world.noise("float16") + 0.06 * world.directions["rope-theta"])
    explanation = Explanation("row", "target", "receipt", "fail")
    find_causes(RecordedRun(oracle, target, trace.outputs, judge(oracle, target, trace)), Runners(), explanation)
    assert explanation.causes[0].summary.startswith("RoPE theta is about 6")


@pytest.mark.parametrize(("dtype", "cause"), [("float16", "unknown"), ("bfloat16", "rope-theta")])
def test_long_prompts_in_which_a_fault_has_stopped_growing_do_not_shrink_its_size(dtype, cause):
    world, target = World(other_length=2048), Target("command", "cpu", dtype)
    is_long = np.arange(POSITIONS)[:, None] >= POSITIONS * 3 // 4
    world.oracle.fingerprints.slopes[0] *= np.where(is_long, 8, 1) / 8
    error = world.noise(dtype) + np.log(1.3) / 8 * world.directions["rope-theta"]
    trace, explanation = world.trace(error), Explanation("row", "target", "receipt", "fail")
    run = RecordedRun(world.oracle, target, trace.outputs, judge(world.oracle, target, trace))
    find_causes(run, Runners(), explanation)
    [found] = explanation.causes
    assert found.cause == cause
    assert 25 <= int(re.search(r"theta is about (\d+)% too high", found.summary + found.evidence)[1]) <= 35
