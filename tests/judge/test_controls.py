"""A gate counts only if it could have failed."""

import json
import sys

import pytest
from msgspec.structs import replace

from parity.judge.verdict import Anchored, judge
from parity.store.records.oracle import Oracle
from parity.store.records.row import Limits, Target
from parity.store.records.trace import NO_TOKEN, Output
from testkit.rounding import World, codes
from tests.support.replays import judged, replayed, trace_of, verdict

LOOK_UP = """
import json, sys
replies = json.load(open("replies.json"))
for line in sys.stdin:
    print(json.dumps({"outputs": [replies[str(each["ids"])] for each in json.loads(line)["prompts"]]}), flush=True)
"""


@pytest.fixture
def pythia(shipped_oracle):
    return shipped_oracle("pythia")


@pytest.fixture
def smollm2(shipped_oracle):
    return shipped_oracle("smollm2")


def constant(oracle, token=1234):
    return [Output.of([token] * len(prompt.ids)) for prompt in oracle.golden.prompts]


def sizes(judgement):
    return {each.fault: each.size for each in judgement.would_catch}


@pytest.mark.parametrize("reprompts", [0, 8])
def test_one_token_everywhere_fails_on_a_noisy_model(pythia, reprompts):
    judgement = judged(pythia, constant(pythia), logprobs=0, reprompts=reprompts)
    assert codes(judgement) == {"choices"} and "outside its top 10" in judgement.problems[0].message


def test_the_second_best_token_everywhere_fails_though_each_gap_is_allowed(pythia):
    second = [Output.of(output.top_ids[:, 1].tolist()) for output in replayed(pythia)]
    assert "choices" in codes(judged(pythia, second, logprobs=0))
    assert verdict(judged(pythia, replayed(pythia), logprobs=0)) == "pass"


@pytest.mark.parametrize(("reprompts", "expected"), [(0, "inconclusive"), (8, "inconclusive"), (None, "fail")])
def test_one_wrong_prompt_among_right_ones_does_not_pass(pythia, reprompts, expected):
    outputs = [*constant(pythia)[:1], *(Output.of(output.ids) for output in replayed(pythia)[1:])]
    assert verdict(judged(pythia, outputs, logprobs=0, reprompts=reprompts)) == expected


@pytest.mark.parametrize("logprobs", [1, 2, 3, 10])
@pytest.mark.parametrize(("dtype", "renormalized"), [("bfloat16", True), ("float32", False)])
def test_scaled_logits_fail_with_any_number_of_log_probabilities(smollm2, logprobs, dtype, renormalized):
    judgement = judged(smollm2, replayed(smollm2, dtype, 1.08, renormalized), logprobs=logprobs)
    assert any("the scale of the logits" in problem.message for problem in judgement.problems)


def test_more_noise_shows_in_a_single_log_probability():
    world = World()
    assert not world.judge(world.noise(), top_k=1).problems
    assert "noise" in codes(world.judge(3 * world.noise(), top_k=1))


def test_two_log_probabilities_scatter_more_than_ten_and_still_pass():
    world = World()
    assert not any(world.judge(1.1 * world.noise(), top_k=2).problems for _ in range(20))


def test_fewer_log_probabilities_give_a_weaker_statement(smollm2):
    ten, one = (sizes(judged(smollm2, replayed(smollm2, "bfloat16"), logprobs=count)) for count in (10, 1))
    none = sizes(judged(smollm2, replayed(smollm2), logprobs=0))
    assert one and all(size > ten[fault] for fault, size in one.items())
    assert none == {"unrelated-tokens": None, "second-best": None}


def test_log_probabilities_at_only_some_positions_are_a_caveat(smollm2):
    outputs = replayed(smollm2, "bfloat16")
    for output in outputs:
        output.top_ids[1::2] = NO_TOKEN
    judgement = judged(smollm2, outputs)
    assert verdict(judgement) == "pass" and judgement.caveats[0].startswith("log-probabilities at only 3")


@pytest.mark.parametrize(("limits", "logprobs"), [(Limits(drift=50), 10), (Limits(drift=50), 0), (Limits(gap=99), 0)])
def test_limits_that_nothing_can_break_are_inconclusive(smollm2, limits, logprobs):
    judgement = judged(smollm2, replayed(smollm2), logprobs=logprobs, limits=limits)
    assert "Tighten the target's `limits`" in judgement.inconclusive and not judgement.would_catch
    assert verdict(judged(smollm2, replayed(smollm2), logprobs=logprobs, limits=Limits(drift=0.3))) == "pass"


def test_loose_limits_leave_the_exact_gate_only_its_tokens(smollm2):
    assert sizes(judged(smollm2, replayed(smollm2), "float32", limits=Limits(drift=50))) == {"changed-token": None}


def against_anchor(oracle, outputs, anchored_outputs=None, held=None, **settings):
    prompts = [
        replace(prompt, output=[(token, None) for token in output.ids])
        for prompt, output in zip(oracle.golden.prompts, anchored_outputs or outputs, strict=True)
    ]
    anchored = Anchored(
        replace(oracle.golden, kind="anchor", prompts=prompts, held=held or {}), trace_of(oracle, outputs, 0)
    )
    target = Target("file", "cpu", "bfloat16", logprobs=False, **settings)
    return judge(oracle, target, trace_of(oracle, outputs, 0, reprompts=0), anchored)


def test_an_anchor_does_not_excuse_wrong_output(pythia):
    assert codes(against_anchor(pythia, constant(pythia))) == {"choices"}


def test_an_anchor_says_when_it_is_all_that_holds_the_engine(smollm2):
    outputs = replayed(smollm2, "bfloat16")
    tight, loose = against_anchor(smollm2, outputs), against_anchor(smollm2, outputs, limits=Limits(drift=50))
    assert verdict(tight) == verdict(loose) == "pass" and sizes(loose) == {"changed-token": None}
    assert not tight.caveats and "held to the anchor alone" in loose.caveats[0]


def test_prompts_that_are_newer_than_the_anchor_rest_on_the_limits(smollm2):
    outputs, right = replayed(smollm2, "bfloat16"), replayed(smollm2)
    newer = {index: 0 for index, output in enumerate(outputs) if output.ids != right[index].ids}
    newer |= {index: 0 for index, prompt in enumerate(smollm2.golden.prompts) if prompt.case == "short"}
    assert codes(against_anchor(smollm2, outputs, right)) == {"divergence"}
    assert "unless the reference scores" in against_anchor(smollm2, outputs, right, newer).inconclusive
    judgement = against_anchor(smollm2, right, right, newer)
    assert verdict(judgement) == "pass" and "changed-token" not in sizes(judgement)
    assert f"does not hold {len(newer)} of the prompts" in judgement.caveats[0]
    assert verdict(against_anchor(smollm2, right, right, newer, limits=Limits(drift=50))) == "inconclusive"
    ids_only = Oracle(smollm2.golden)
    assert "Propose a new anchor" in against_anchor(ids_only, outputs, right, newer).inconclusive


def test_a_run_prints_what_it_would_have_caught_or_why_it_cannot_tell(shipped, pythia):
    def run(outputs, status):
        shipped.write("ids.json", json.dumps([output.ids for output in outputs]))
        text = shipped.parity("run", "pythia", "--target", "dump", "--no-record", "--verbose", expect=status).out
        return " ".join(text.split())

    shipped.set_target("pythia", "dump", engine="file", dtype="bfloat16", path="ids.json", score=False)
    assert (
        "inconclusive: the engine gave only IDs" in (text := run(replayed(pythia, "bfloat16"), 3))
        and "would have caught" not in text
    )
    assert "would have caught the attention scale off by" in run(replayed(pythia), 0)
    assert "are outside its top 10" in run(constant(pythia), 1)


def test_a_single_log_probability_is_labelled_and_its_fault_is_named(shipped, smollm2):
    def run(scale, status):
        outputs = replayed(smollm2, "float32", scale)
        replies = {}
        for prompt, output in zip(smollm2.golden.prompts, outputs, strict=True):
            best = zip(output.ids, output.top_logprobs[:, 0].tolist(), strict=True)
            replies[str(prompt.prompt_ids)] = {"ids": output.ids, "logprobs": [[pair] for pair in best]}
        shipped.write("replies.json", json.dumps(replies))
        return shipped.parity("run", "smollm2", "--target", "one", expect=status).out

    shipped.set_target("smollm2", "one", engine="command", dtype="bfloat16", command=[sys.executable, "-c", LOOK_UP])
    assert "only 1 of 10 log-probabilities a position" in run(1, 0)
    page = shipped.parity("report", "--html", "-", expect=0).out
    assert "any one block off by" in page
    run(1.08, 1)
    explained = shipped.parity("explain", "smollm2", "--target", "one", "--offline", "--json", expect=0).json
    assert explained["causes"][0]["cause"] == "logit-scale"
