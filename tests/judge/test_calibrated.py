"""The limits, on an oracle of random numbers whose noise and faults are known exactly."""

import tomllib
from unittest.mock import patch

import numpy as np
import pytest

from parity.judge.checks import Sample, check_all
from parity.judge.constants import FALSE_ALARMS
from parity.judge.divergence import divergences
from parity.judge.drift import errors_of
from parity.judge.limits import bounds_of
from parity.judge.verdict import judge
from parity.store.records.golden import Expected, Golden
from parity.store.records.oracle import Oracle
from parity.store.records.row import Limits, Target
from parity.store.records.trace import Output
from testkit.rounding import LEVELS, TOKENS, World, codes


@pytest.fixture
def world():
    return World()


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("top_k", [10, 5, 2])
def test_noise_like_the_reference_s_passes_although_tokens_differ(world, dtype, top_k):
    judgements = [world.judge(world.noise(dtype), dtype, top_k) for _ in range(6)]
    assert [each.problems for each in judgements] == [[]] * 6
    assert any(result.first for each in judgements for result in each.prompts)
    assert judgements[0].gate == "calibrated"


def test_every_check_says_how_much_of_its_limit_was_used(world):
    checks = {check.name: check for check in world.judge(world.noise()).checks}
    assert checks.keys() == {"noise", "fingerprint", "gap", "choices"}
    assert all(0 <= check.used < 1 and check.where and check.limit > 3 for check in checks.values())


@pytest.mark.parametrize("top_k", [10, 1, 0])
def test_the_checks_of_a_run_share_one_budget(world, top_k):
    target = Target("command", "cpu", "bfloat16")
    errors = errors_of(world.oracle, world.trace(world.noise(), top_k).outputs)
    card = check_all(Sample(world.oracle, errors, bounds_of(target, world.oracle)), tokens_may_differ=True)
    assert FALSE_ALARMS / 2 < card.spent <= FALSE_ALARMS * (1 + 1e-9)


@pytest.mark.parametrize("top_k", [10, 1, 0])
def test_the_evidence_of_a_correct_engine_is_no_more_frequent_than_it_claims(world, top_k):
    """With a budget of one run in five in place of one in a thousand, false alarms can be counted."""
    with patch("parity.judge.scorecard.FALSE_ALARMS", 0.2):
        runs = [world.judge(world.noise(), top_k=top_k, logprobs=top_k > 0, prompts=range(12, 16)) for _ in range(60)]
        assert world.judge(20 * world.noise(), top_k=top_k, logprobs=top_k > 0, prompts=range(12, 16)).problems
    assert sum(bool(each.problems) for each in runs) <= 0.2 / 4 * len(runs)


def test_half_as_much_noise_again_fails(world):
    assert "noise" in codes(world.judge(1.5 * world.noise()))


def test_bfloat16_noise_fails_a_target_that_claims_float16(world):
    assert "noise" in codes(world.judge(world.noise("bfloat16"), "float16"))


def test_log_probabilities_that_are_not_normalized_fail(world):
    trace = world.trace(world.noise())
    for output in trace.outputs.values():
        output.top_logprobs -= 0.5
    [problem, *_] = judge(world.oracle, Target("command", "cpu", "bfloat16"), trace).problems
    assert problem.code == "noise" and "the best log-probability" in problem.message


def test_a_token_that_enters_the_list_from_nowhere_fails_though_it_is_never_chosen(world):
    error = world.noise()
    error[70:74, 30] = world.logits[70:74, 0] - world.logits[70:74, 30] - 1
    assert {problem.prompt for problem in world.judge(error).problems if problem.position} == {2}


def test_one_bad_prompt_fails_and_is_named(world):
    error = world.noise()
    error[world.oracle.spans[5]] *= 2.6
    places = {(each.case, each.prompt) for each in world.judge(error).problems if each.prompt is not None}
    assert places == {("main", 5)}


def test_one_bad_stretch_fails_and_is_placed(world):
    error = world.noise()
    error[5 * TOKENS + 20 : 5 * TOKENS + 24] *= 4.5
    [problem] = [each for each in world.judge(error).problems if each.code == "noise" and each.position]
    assert problem.prompt == 5 and 18 <= problem.position <= 22


def test_a_small_error_at_every_edge_of_a_block_adds_up(world):
    error = world.noise()
    for prompt, span in zip(world.oracle.golden.prompts, world.oracle.spans, strict=True):
        error[span][(len(prompt.prompt_ids) + np.arange(TOKENS)) % 16 == 0] *= 3
    assert any("edges of blocks of 16" in problem.message for problem in world.judge(error).problems)


@pytest.mark.parametrize("sign", [1, -1])
def test_an_error_of_half_the_noise_is_found_by_its_direction(world, sign):
    problems = world.judge(world.noise() + sign * 0.03 * world.directions["layers.0.mlp"]).problems
    assert {problem.code for problem in problems} == {"fingerprint"}
    assert "layers.0.mlp is about" in problems[0].message
    assert f"% too {'high' if sign > 0 else 'low'}" in problems[0].message


def test_the_scale_of_the_logits_needs_no_stored_fingerprint(world):
    [problem, *_] = world.judge(world.noise() + 0.025 * world.logits).problems
    assert problem.code == "fingerprint" and "scale of the logits is about 2" in problem.message


def test_a_sure_bias_that_is_far_below_the_noise_passes(world):
    assert not world.judge(0.01 * world.noise() + 0.006 * world.directions["rope-theta"]).problems


def test_a_direction_that_the_reference_s_own_rounding_has_passes():
    biased, plain = World(bias=0.35), World()
    assert not biased.judge(biased.noise()).problems
    assert codes(plain.judge(plain.noise() + LEVELS["bfloat16"] * biased.bias)) == {"fingerprint"}


def test_candidates_lost_to_large_noise_do_not_look_like_a_smaller_logit_scale():
    world = World(levels={"bfloat16": 1.0, "float16": 0.12})
    assert [world.judge(world.noise()).problems for _ in range(4)] == [[]] * 4


def test_noise_in_bursts_passes_only_where_the_reference_has_it():
    bursty, calm = World(bursts=0.02), World()
    assert [bursty.judge(bursty.noise()).problems for _ in range(4)] == [[]] * 4
    assert "noise" in codes(calm.judge(bursty.noise()))


@pytest.mark.parametrize(
    ("dtype", "length", "factor", "verdict"),
    [
        ("float16", 2000, 7, "pass"),
        ("float16", 100, 7, "fail"),
        ("float16", 9000, 30, "fail"),
        ("bfloat16", 2000, 7, "fail"),
    ],
)
def test_only_float16_sums_may_lose_accuracy_with_length_and_only_so_far(dtype, length, factor, verdict):
    world = World(other_length=length)
    error = world.noise(dtype)
    error[12 * TOKENS :] *= factor
    assert world.judge(error, dtype, attention_sums="float16").cases == {"main": "pass", "other": verdict}


def test_a_case_has_the_same_verdict_alone_as_among_the_others(world):
    error = world.noise()
    error[12 * TOKENS :] += 0.05 * world.directions["rope-theta"][12 * TOKENS :]
    together = world.judge(error)
    assert together.cases == {"main": "pass", "other": "fail"}
    assert world.judge(error, prompts=range(12, 16)).problems == together.problems
    assert not world.judge(error, prompts=range(12)).problems


def test_a_token_that_is_not_the_engine_s_own_best_fails(world):
    trace = world.trace(world.noise())
    output = trace.outputs[3]
    position = int((output.top_logprobs[:, 0] - output.top_logprobs[:, 1]).argmin())
    output.ids[position] = int(output.top_ids[position, 1])
    [problem] = judge(world.oracle, Target("command", "cpu", "bfloat16"), trace).problems
    assert (problem.code, problem.prompt, problem.position) == ("not-argmax", 3, position)


def test_an_engine_without_log_probabilities_is_held_by_its_choices(world):
    assert not world.judge(world.noise(), top_k=0, logprobs=False).problems
    assert codes(world.judge(10 * world.noise(), top_k=0, logprobs=False)) >= {"gap", "choices"}
    assert codes(world.judge(world.noise(), top_k=0)) == {"no-logprobs"}


def test_float32_drift_has_a_floor_and_grows_with_the_model_s_own_noise(world):
    def limit(world):
        return next(check.limit for check in world.judge(0, "float32").checks if check.name == "drift")

    noisy = World(levels=LEVELS | {"float32": 2e-4})
    assert limit(world) == 0.0003
    assert limit(noisy) == pytest.approx(4 * noisy.oracle.golden.noise["float32"], rel=0.1)
    assert "drift" in codes(world.judge(50 * world.noise("float32"), "float32"))
    assert "drift" not in codes(noisy.judge(2 * noisy.noise("float32"), "float32"))


def test_float32_holds_each_prompt_and_stretch_too(world):
    error = world.noise("float32")
    error[2 * TOKENS + 7] *= 300
    assert "stretch-drift" in codes(world.judge(error, "float32"))
    error = world.noise("float32")
    error[world.oracle.spans[2]] *= 100
    assert "prompt-drift" in codes(world.judge(error, "float32"))


def test_a_target_s_own_limits_replace_the_measured_ones(world):
    assert not world.judge(3 * world.noise(), limits=Limits(drift=0.4)).problems
    assert "drift" in codes(world.judge(world.noise(), limits=Limits(drift=0.03)))
    assert codes(world.judge(world.noise(), limits=Limits(gap=1e-4))) == {"gap"}
    assert codes(world.judge(world.noise(), limits=Limits(prompt_drift=0.01))) == {"prompt-drift"}


def suggested(world, error, **settings):
    message = world.judge(error, "q4", **settings).inconclusive
    assert "needs limits of its own" in message
    line = next((line for line in message.splitlines() if line.startswith("  limits")), None)
    return line and Limits(**tomllib.loads(line)["limits"]), message


def test_suggested_limits_pass_a_like_run_and_fail_a_worse_one(world):
    quantized = 0.15 * world.directions["int8-weights"]
    limits, message = suggested(world, quantized + world.noise())
    assert "parity revise" in message and "Check the engine" not in message
    assert not world.judge(quantized + world.noise(), "q4", limits=limits).problems
    assert "drift" in codes(world.judge(2 * quantized + world.noise(), "q4", limits=limits))
    faulty = quantized + world.noise() + 0.1 * world.directions["rope-theta"]
    assert codes(world.judge(faulty, "q4", limits=limits)) == {"fingerprint"}


def test_no_limits_are_suggested_from_a_run_that_shows_a_fault(world):
    limits, message = suggested(world, world.noise() + 0.3 * world.directions["rope-theta"])
    assert limits is None and "looks as if RoPE theta" in message
    limits, message = suggested(world, 40 * world.noise())
    assert limits is None and "large enough to hide" in message
    error = world.noise()
    limits, message = suggested(world, 0.7 * error / error.std())
    assert limits is None and "large enough to hide" in message
    limits, message = suggested(world, 100 * world.noise(), top_k=0, logprobs=False)
    assert limits is None and "of its tokens are the oracle's" in message


def test_a_quantized_engine_without_log_probabilities_is_offered_a_gap(world):
    limits, _ = suggested(world, 3 * world.noise(), top_k=0, logprobs=False)
    assert limits == Limits(gap=limits.gap)
    assert codes(world.judge(20 * world.noise(), "q4", top_k=0, logprobs=False, limits=limits)) >= {"gap"}


@pytest.mark.parametrize(("margin", "closeness"), [(0.3, "near-tie"), (5.7, "clear")])
def test_a_wide_limit_on_gaps_does_not_make_a_large_margin_a_near_tie(margin, closeness):
    expected = Expected("case", [1], 1, [(5, None)])
    golden = Golden(1, "oracle", "captured", "0" * 64, "0" * 64, {}, [expected])
    oracle = Oracle(golden, np.array([[5, 6]]), np.array([[-0.1, -0.1 - margin]]))
    [found] = divergences(oracle, 0, expected, Output.of([6]), gap_limit=8)
    assert (found.margin, found.closeness) == (margin, closeness)
