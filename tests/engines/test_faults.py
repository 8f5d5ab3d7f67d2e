"""The built-in cases against bugs that real engines have shipped."""

import pytest

from testkit.faulty_engine import FAULTS, command
from tests.support.engines import problems, run

# The case that is there to catch each fault, and how the fault shows in it.
CAUGHT_BY = {
    "head-mapping": ("short", "divergence"),
    "decode-path": ("short", "divergence"),
    "kv-boundary": ("kv-boundary", "drift"),
    "batching": ("isolation", "drift"),
    "request-state": ("isolation", "drift"),
    "non-finite": ("short", "non-finite"),
    "stopping": ("short", "long-output"),
}


def test_the_engine_passes_without_a_fault(with_cases):
    result = run(with_cases, expect=0, engine="command", command=command("{weights}"))
    assert result["cases"] == dict.fromkeys(["short", "kv-boundary", "long", "isolation"], "pass")
    assert result["weights"] == "verified"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_reported_fault_is_caught(with_cases, fault):
    case, code = CAUGHT_BY[fault]
    result = run(with_cases, "--case", case, expect=1, engine="command", command=command("{weights}", fault))
    assert result["cases"] == {case: "fail"} and code in problems(result)


def test_a_fault_between_requests_spares_the_prompt_that_runs_alone(with_cases):
    target = {"engine": "command", "command": command("{weights}", "request-state"), "reprompts": 0}
    result = run(with_cases, "--case", "isolation", expect=1, **target)
    labels = [prompt.get("batch") for prompt in with_cases.oracle("tiny")["prompts"]]
    drifts = {labels[each["index"]]: each["drift"] for each in result["prompts"]}
    assert drifts["alone"] < 0.001 < drifts["after"]
