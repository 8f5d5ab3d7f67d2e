import pytest

from parity.engines import Engine, Expected, Job, Output
from parity.engines.follow import follow
from parity.store.records.row import Pin, Target
from tests.support.engines import noted, problems, run, scripted, survivors
from tests.support.team import ROW

SECOND_BEST_AT = """
for output in outputs:
    for position in range(len(output['ids'])):
        if 8 - len(output['ids']) + position in {}:
            output['ids'][position] = output['logprobs'][position][1][0]
"""


def first_prompts(project):
    return [request["prompts"][0] for request in noted(project, "requests")]


def test_an_engine_is_prompted_again_from_the_goldens_prefix(project):
    result = run(project, expect=1, **scripted(project, SECOND_BEST_AT.format({2, 5})))
    assert (result["prompts"][0]["divergences"], result["prompts"][0]["judged"]) == ([2, 5], 8)
    prompt, golden = project.oracle(ROW)["prompts"][0]["prompt_ids"], project.oracle_ids(ROW)[0]
    assert first_prompts(project) == [{"ids": prompt + golden[:done], "max_new_tokens": 8 - done} for done in (0, 3, 6)]


def test_prompting_again_is_bounded_and_the_judged_positions_are_counted(project):
    result = run(project, expect=1, reprompts=2, **scripted(project, SECOND_BEST_AT.format(range(8))))
    assert [(each["judged"], each["positions"]) for each in result["prompts"]] == [(3, 8)] * 3
    assert len(noted(project, "requests")) == 3
    assert "9 of 24 positions judged" in project.parity("show", result["receipt"]).out


class AlwaysAnother(Engine):
    def decode(self, requests):
        return [Output.of([1] * each.max_new_tokens) for each in requests]

    def identity(self):
        raise NotImplementedError


@pytest.mark.parametrize(("has_failed", "judged"), [(False, 40), (True, 9)])
def test_an_engine_is_followed_to_the_end_unless_its_run_has_failed(has_failed, judged):
    engine = AlwaysAnother(Job(None, Pin(), Target("mine", "cpu", "bfloat16")))
    trace = follow(engine, [Expected("case", [0], 40, [(0, None)] * 40)], [0], has_failed=lambda _: has_failed)
    assert len(trace.outputs[0].ids) == judged


def test_a_crash_in_one_case_leaves_the_others_to_run(with_cases):
    target = scripted(with_cases, "if len(request['prompts'][0]['ids']) == 10: os.abort()")
    result = run(with_cases, expect=1, **target)
    assert result["cases"] == {"short": "pass", "kv-boundary": "fail", "long": "pass", "isolation": "pass"}
    assert len(noted(with_cases, "pids")) == 2 and not survivors(with_cases)


def test_a_case_is_given_up_after_three_crashes_or_one_timeout(with_cases):
    result = run(with_cases, "--case", "isolation", expect=1, **scripted(with_cases, "sys.exit(1)"))
    assert len(noted(with_cases, "pids")) == 3 and len(result["problems"]) == 1
    run(with_cases, "--case", "isolation", expect=1, timeout=1, **scripted(with_cases, "time.sleep(600)"))
    assert len(noted(with_cases, "pids")) == 4


def test_an_engine_that_vanishes_after_a_wrong_answer_still_fails(project):
    act = SECOND_BEST_AT.format({1}) + "print(json.dumps(reply)); os.unlink('engine'); sys.exit()"
    python, *arguments = scripted(project, act)["command"]
    project.write("engine", f'#!/bin/sh\nexec "{python}" "$@"\n').chmod(0o755)
    result = run(project, expect=1, engine="command", command=["./engine", *arguments])
    assert {"crash", "divergence"} <= problems(result).keys()


def test_repeat_counts_the_failures_of_an_unstable_engine(project):
    act = "if len(open('requests').readlines()) in (2, 4): first['ids'][7] = first['logprobs'][7][1][0]"
    result = run(project, "--repeat", 5, expect=1, **scripted(project, act))
    assert (result["failed_tries"], result["tries"]) == (2, 5)
    assert "2 of 5 tries failed" in project.parity("show", result["receipt"]).out


def test_a_further_prompt_asks_only_for_what_is_likely_to_be_judged(project):
    result = run(project, expect=1, **scripted(project, SECOND_BEST_AT.format(range(8))))
    assert [each["judged"] for each in result["prompts"]] == [8, 8, 8]
    assert [prompt["max_new_tokens"] for prompt in first_prompts(project)] == [8, 4, 4, 4, 4, 3, 2, 1]


def test_a_command_that_reports_other_prompt_ids_fails(project):
    run(project, expect=0, **scripted(project, "first['prompt_ids'] = request['prompts'][0]['ids']"))
    result = run(project, expect=1, **scripted(project, "first['prompt_ids'] = [256, *request['prompts'][0]['ids']]"))
    assert (
        list(problems(result)) == ["prompt-tokens"] and 'adds "<end>" at the start' in problems(result)["prompt-tokens"]
    )
