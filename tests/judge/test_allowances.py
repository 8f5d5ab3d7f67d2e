"""What one engine needs must not excuse another. Each wrong engine here stands beside a right one that passes."""

import dataclasses

import numpy as np
import pytest

from parity.judge.verdict import judge
from parity.store.records.row import Target
from parity.store.records.target_table import make_target
from parity.store.records.trace import Output
from testkit.rounding import World, codes
from tests.support.replays import judged, replayed, trace_of, verdict


def coarse_on_long_prompts(oracle):
    pairs = zip(oracle.golden.prompts, replayed(oracle, "float16"), replayed(oracle, "bfloat16", run=0), strict=True)
    return [coarse if len(prompt.prompt_ids) > 1500 else fine for prompt, fine, coarse in pairs]


def test_float16_with_the_error_of_bfloat16_on_long_prompts_fails_and_is_told_what_to_declare(shipped_oracle):
    oracle = shipped_oracle("smollm2")
    right, wrong = (
        judged(oracle, each, "float16") for each in (replayed(oracle, "float16"), coarse_on_long_prompts(oracle))
    )
    assert verdict(right) == "pass" and not right.allowances
    assert {problem.case for problem in wrong.problems} == {"long"}
    assert 'attention_sums = "float16"' in wrong.problems[0].message
    assert "attention_sums" not in judged(oracle, replayed(oracle, "bfloat16"), "float16").problems[0].message


@pytest.mark.parametrize(
    ("engine", "keys", "shown", "is_allowed"),
    [
        ("llama-cpp", {"url": "http://127.0.0.1:1"}, {}, True),
        ("llama-cpp", {"serve": ["llama-server", "-fa", "on"]}, {}, True),
        ("llama-cpp", {"serve": ["llama-server", "-fa", "off"]}, {}, False),
        ("llama-cpp", {"serve": ["llama-server"], "env": {"LLAMA_ARG_FLASH_ATTN": "off"}}, {}, False),
        ("llama-cpp", {"attention_sums": "float32"}, {}, False),
        ("openai", {}, {"owner": "llamacpp"}, True),
        ("openai", {}, {"owner": "vllm"}, False),
        ("vllm", {}, {}, False),
        ("command", {"attention_sums": "float16"}, {}, True),
    ],
)
def test_long_sums_are_allowed_only_where_they_are_detected_or_declared(
    shipped_oracle, engine, keys, shown, is_allowed
):
    oracle, target = shipped_oracle("smollm2"), make_target(engine, "cpu", "float16", **keys).as_shown(shown)
    judgement = judge(oracle, target, trace_of(oracle, coarse_on_long_prompts(oracle)))
    assert verdict(judgement) == ("pass" if is_allowed else "fail")
    assert any("summed in float16" in each for each in judgement.allowances) == is_allowed


def taking_the_runner_up(output, margin):
    columns = 1 * (output.top_logprobs[:, :1] - output.top_logprobs[:, 1:2] < margin)
    ids, logprobs = (np.take_along_axis(each, columns, 1) for each in (output.top_ids, output.top_logprobs))
    return Output(ids[:, 0].tolist(), ids, logprobs)


@pytest.mark.parametrize("row", ["smollm2", "pythia", "qwen3-next-tiny", "deepseek-v3-tiny"])
def test_one_log_probability_does_not_hide_the_runner_up_at_every_near_tie(shipped_oracle, row):
    oracle = shipped_oracle(row)
    assert verdict(judged(oracle, replayed(oracle, "bfloat16"), logprobs=1)) == "pass"
    wrong = judged(oracle, [taking_the_runner_up(each, 0.1) for each in replayed(oracle)], logprobs=1)
    assert any("the runner-up was chosen at" in problem.message for problem in wrong.problems)


def test_exact_log_probabilities_leave_no_rounding_to_blame_for_a_few_other_tokens(shipped_oracle):
    oracle = shipped_oracle("smollm2")
    exact, rounded = replayed(oracle), replayed(oracle, "bfloat16")
    wrong = [taking_the_runner_up(output, 0.15 * (index < 4)) for index, output in enumerate(exact)]
    assert verdict(judged(oracle, wrong, logprobs=1)) == "fail"
    assert verdict(judged(oracle, [*wrong[:4], *rounded[4:]], logprobs=1)) == "pass"


@pytest.mark.parametrize("logprobs", [10, 1, 0])
def test_near_ties_between_experts_do_not_excuse_many_tokens_from_outside_the_list(shipped_oracle, logprobs):
    oracle = shipped_oracle("qwen3-next-tiny")
    right = judged(oracle, replayed(oracle, "bfloat16"))
    assert verdict(right) == "pass" and "near ties between experts" in right.allowances[0]
    outputs = replayed(oracle)
    for output in outputs[:30]:
        # One of the oracle's candidates stays in the list.
        output.top_ids[3, :-1] = np.setdiff1d(np.arange(100, 120), output.top_ids[3])[:9]
        output.ids[3] = int(output.top_ids[3, 0])
    assert "choices" in codes(judged(oracle, outputs, logprobs=logprobs))


@pytest.mark.parametrize("row", ["smollm2", "pythia"])
@pytest.mark.parametrize("settings", [{}, {"score": False}])
def test_other_tokens_from_ids_alone_are_no_pass_unless_they_are_scored(shipped_oracle, row, settings):
    oracle = shipped_oracle(row)
    assert verdict(judged(oracle, replayed(oracle), logprobs=0, **settings)) == "pass"
    judgement = judged(oracle, replayed(oracle, "bfloat16"), logprobs=0, **settings)
    assert ("score = false" if settings else "--weights DIR") in judgement.inconclusive
    assert set(judgement.cases.values()) == {"not-run"}


def test_a_pass_needs_every_position(shipped_oracle):
    oracle = shipped_oracle("smollm2")
    assert verdict(judged(oracle, replayed(oracle, "bfloat16"))) == "pass"
    reason = judged(oracle, replayed(oracle, "bfloat16"), reprompts=0).inconclusive
    assert "positions were not judged" in reason and "`reprompts`" in reason


@pytest.mark.parametrize(
    ("margin", "gate", "expected"), [(2e-5, None, "pass"), (2e-5, "exact", "fail"), (1e-4, None, "fail")]
)
def test_float32_excuses_only_a_tie_that_it_cannot_settle_itself(margin, gate, expected):
    world = World()
    line = int(np.abs(world.shape[:, 0] - 0.8).argmin())
    world.logits[line, 1] = world.logits[line, 0] - margin
    trace = world.trace(0)
    world.oracle = dataclasses.replace(
        world.oracle, top_logprobs=np.concatenate([each.top_logprobs for each in trace.outputs.values()])
    )
    error = np.zeros(world.logits.shape)
    error[line, 1] = 1.5 * margin
    judgement = world.judge(error, "float32", gate=gate)
    assert any(result.first for result in judgement.prompts) and verdict(judgement) == expected


def test_a_lone_prompt_of_a_mixture_that_needs_the_allowance_throughout_is_inconclusive(shipped_oracle):
    oracle = shipped_oracle("qwen3-next-tiny")
    index = max(range(16), key=lambda at: oracle.ties["bfloat16"].earlier[oracle.spans[at]].min())
    trace = trace_of(oracle, replayed(oracle))
    trace.asked, trace.outputs = [index], {index: trace.outputs[index]}
    target = Target("command", "cpu", "bfloat16")
    assert verdict(judge(oracle, target, trace)) == "pass"
    sizes = 0.5 * oracle.ties["bfloat16"].earlier[oracle.spans[index], None]
    output = trace.outputs[index]
    output.top_logprobs[:, 1:] -= (sizes * (np.arange(9) % 2) * 2).astype(np.float32)
    assert "Judge more prompts" in judge(oracle, target, trace).inconclusive
