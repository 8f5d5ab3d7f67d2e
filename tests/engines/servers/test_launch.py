import sys

import pytest

from parity.store.host.process import free_port
from testkit.project import CHECKOUT
from tests.support.engines import identity, noted, problems, run, survivors
from tests.support.fake_server import serving


def served(*flags, port="{port}"):
    argv = [sys.executable, "-m", "tests.support.fake_server", "vllm", "{weights}", str(port), *flags]
    return {"engine": "vllm", "serve": argv, "env": {"PYTHONPATH": str(CHECKOUT)}}


def test_a_served_server_is_started_verified_and_stopped(project):
    result = run(project, expect=0, **served())
    assert result["weights"] == "verified" and identity(project, result)["executables"]
    assert len(noted(project, "pids")) == 1 and not survivors(project)


def test_a_server_may_have_a_port_of_its_own(project):
    port = free_port()
    assert "cannot tell where" in run(project, expect=2, **served(port=port))["reason"]
    run(project, expect=0, url=f"http://127.0.0.1:{port}")


def test_a_server_left_on_the_port_is_not_taken_for_the_new_one(project, tiny_model):
    with serving("vllm", tiny_model) as old:
        result = run(project, expect=3, url=old.url, **served(port=old.server_port))
    assert "already listens" in result["reason"] and not old.seen


def test_a_server_that_dies_fails_its_case_and_is_started_again(with_cases):
    cases = ["short", "kv-boundary", "isolation"]
    result = run(with_cases, expect=1, cases=cases, **served("--die-on", "12"))
    assert result["cases"] == {"short": "pass", "kv-boundary": "fail", "isolation": "pass"}
    assert "exited with status 9" in problems(result)["crash"] and "out of memory" in problems(result)["crash"]
    assert not survivors(with_cases)


def test_a_server_with_other_weights_is_stopped(project):
    result = run(project, expect=1, artifacts={"model.safetensors": "0" * 64}, **served())
    assert result["weights"] == "wrong" and not survivors(project)


@pytest.mark.parametrize(("then", "words"), [("exit 4", "exited with status 4"), ("sleep 600", "was not ready")])
def test_a_server_that_never_comes_up_has_failed(project, monkeypatch, then, words):
    monkeypatch.setenv("MY_KEY", "sk-secret")
    serve = ["sh", "-c", f"echo $$ > pids; echo no room on {{port}} with $MY_KEY; {then}"]
    [reason] = problems(run(project, expect=1, engine="sglang", serve=serve, timeout=1, api_key_env="MY_KEY")).values()
    assert words in reason and "no room on" in reason and "sk-secret" not in reason
    assert not survivors(project)
