"""`parity forget` takes a failed experiment out of the status, and never makes a false green."""

import sys

import pytest

from parity.engines.file import FileEngine
from parity.errors import EngineFailure
from tests.support.team import ROW, TARGET

ENGINE = """
import json, os, sys
prompts = json.load(open("goldens/tiny/oracle.json"))["prompts"]
answers = {tuple(prompt["prompt_ids"]): [token for token, _ in prompt["output"]] for prompt in prompts}
if os.environ.get("BREAK"):
    sys.exit("it broke")
for request in map(json.loads, sys.stdin):
    print(json.dumps({"outputs": [{"ids": answers[tuple(each["ids"])]} for each in request["prompts"]]}), flush=True)
"""


def forget(team, target=TARGET, expect=0):
    return team.parity("forget", ROW, "--target", target, "--json", expect=expect).json


@pytest.fixture
def program(team):
    """`team` with the target `own`, which has passed, and which crashes while $BREAK is set."""
    team.write("engine.py", ENGINE)
    team.set_target(ROW, "own", engine="command", command=[sys.executable, "engine.py"], logprobs=False)
    team.commit()
    team.run(target="own", expect=0)
    return team


def test_an_earlier_pass_counts_again_once_the_experiment_is_undone(team):
    team.run(expect=0)
    finding = team.fail()
    result = forget(team)
    assert (result["discarded"], result["status"], result["contradicted_pass"]) == ([finding], "stale", None)
    team.dump()
    assert team.status(ROW, TARGET) == "passing" and team.git("status", "--porcelain") == ""
    assert team.receipt(result["failures"][0])["verdict"] == "fail" and team.files(".parity/discarded")


def test_a_failure_that_opened_no_finding_is_forgotten_too(team):
    team.dump(wrong_at=2)
    team.run("--no-record", expect=1)
    assert team.status(ROW, TARGET) == "failing" and forget(team)["status"] == "not-run"
    assert "no failure to forget" in team.parity("forget", ROW, "--target", TARGET, expect=0).out


def test_a_flaky_failure_of_the_same_build_leaves_the_target_not_run(program, monkeypatch):
    passed = program.run(target="own", expect=0)["receipt"]
    monkeypatch.setenv("BREAK", "1")
    program.run(target="own", expect=1)
    program.write("engine.py", ENGINE + "# an experiment\n")
    program.run(target="own", expect=1)
    program.write("engine.py", ENGINE)
    result = forget(program, "own")
    assert (result["status"], result["contradicted_pass"], len(result["failures"])) == ("not-run", passed, 2)
    assert program.receipt(passed)["verdict"] == "pass"
    program.parity("run", ROW, "--target", "own", "--resume", expect=1)


def test_a_crash_that_recorded_less_about_itself_is_no_other_build(team, monkeypatch):
    def crash(engine):
        raise EngineFailure("crash", "it broke")

    team.run(expect=0)
    monkeypatch.setattr(FileEngine, "start", crash)
    failed = team.run(expect=1)
    assert failed["problems"][0]["code"] == "crash" and forget(team)["status"] == "not-run"


def test_a_committed_finding_stays_and_so_do_its_runs(team):
    team.run(expect=0)
    committed = team.fail(wrong_at=2)
    team.commit()
    experiment = team.fail(wrong_at=5)
    result = forget(team, expect=1)
    assert (result["discarded"], list(result["kept"]), len(result["failures"])) == ([experiment], [committed], 1)
    team.dump()
    assert team.status(ROW, TARGET) == "failing" and team.findings(ROW) == [committed]


def test_other_targets_are_left_alone(team):
    finding = team.fail()
    assert forget(team, "cpu")["discarded"] == [] and team.findings(ROW) == [finding]
    assert "unknown target" in forget(team, "absent", expect=2)["error"]


def test_a_failure_and_discard_both_point_to_it(team):
    team.dump(wrong_at=2)
    command = f"parity forget {ROW} --target {TARGET}"
    assert command in team.parity("run", ROW, "--target", TARGET, expect=1).out
    assert command in team.parity("discard", *team.findings(ROW), expect=0).out
