"""The policy that frees where an engine lives, and what it must not excuse."""

import sys

import pytest

from parity.review.log.working_log import WorkingEventLog
from parity.store.workspace.root import Workspace
from tests.support.breakages import ENGINE

POLICY = "specs/policy.toml"
COMMAND = [sys.executable, "-IS", "engine.py"]
MOVES = {
    "command": lambda t: t.set_target("tiny", "engine", command=[*COMMAND, "--fast"]),
    "env": lambda t: t.set_target("tiny", "engine", env={"THREADS": "2"}),
    "build": lambda t: t.set_target("tiny", "engine", build=["true"]),
    "timeout": lambda t: t.set_target("tiny", "engine", timeout=900.0),
    "url": lambda t: t.set_target("tiny", "served", url="http://127.0.0.1:8081", api_key_env="KEY"),
    "owner": lambda t: t.replace("models/tiny.toml", "owner@example.org", "third@example.org"),
}


@pytest.fixture
def placed(bare):
    """A program that passes while its dump is right, and a server that is never called."""
    bare.write("engine.py", ENGINE.replace("import fault\n", ""))
    bare.set_target("tiny", "engine", engine="command", command=COMMAND, logprobs=False)
    bare.set_target("tiny", "served", engine="vllm", url="http://127.0.0.1:8080")
    bare.land()
    return bare


def test_a_move_needs_no_review_and_is_listed(placed):
    for move in MOVES.values():
        move(placed)
    done = placed.parity("guard", "--base", "main", expect=0)
    assert 'url: "http://127.0.0.1:8080" -> "http://127.0.0.1:8081"' in done.out
    freed = placed.parity("guard", "--base", "main", "--json").json["freed"]
    assert [each["key"] for each in freed] == ["row:tiny", "target:tiny/engine", "target:tiny/served"]


def test_an_existing_workspace_keeps_them_under_review_until_a_revision_says_otherwise(placed):
    (placed.root / POLICY).unlink()
    placed.approve(placed.revise())
    placed.land()
    placed.parity("init", expect=0)
    assert not (placed.root / POLICY).exists()
    MOVES["url"](placed)
    assert placed.guard() == ["needs-revision"]
    placed.git("checkout", "models")

    placed.write(POLICY, "free_engine_location = true\n")
    assert placed.guard() == ["needs-revision"]
    placed.approve(placed.revise())
    MOVES["url"](placed)
    assert placed.guard() == ["needs-revision"]  # it is the base's policy that counts


def test_turning_the_policy_off_does_not_turn_self_review_on(placed):
    (placed.root / POLICY).unlink()
    placed.approve(placed.revise())
    placed.land()
    assert not WorkingEventLog(Workspace(placed.root)).trust.self_review


@pytest.mark.parametrize("extra", [{"dtype": "bfloat16"}, {"platform": "other"}, {"sources": ["README"]}])
def test_a_move_carries_no_other_change_along(placed, extra):
    placed.set_target("tiny", "engine", env={"THREADS": "2"}, **extra)
    assert placed.guard() == ["needs-revision"]


def test_taking_away_a_target_s_address_is_no_move(placed):
    placed.replace("models/tiny.toml", 'url = "http://127.0.0.1:8080"', "")
    assert placed.guard() == ["needs-revision"]


def test_a_move_makes_a_pass_stale(placed):
    placed.run(target="engine", expect=0)
    MOVES["env"](placed)
    assert placed.status("tiny", "engine") == "stale"


def test_another_command_cannot_end_a_finding(placed):
    placed.write("right.py", placed.read("engine.py").replace("out/ids.json", "right.json"))
    placed.write("right.json", placed.read("out/ids.json"))
    placed.write("engine.py", "raise SystemExit('out of memory')")
    placed.land()
    finding = placed.run(target="engine", expect=1)["finding"]
    placed.approve(placed.diagnose(finding, "product"))
    placed.land()

    placed.set_target("tiny", "engine", command=[*COMMAND[:2], "right.py"])
    assert finding in placed.parity("guard", "--base", "main", expect=1).out
    # Not even if the edit reached the trunk by a branch that was checked before the finding landed.
    placed.commit()
    placed.git("branch", "-f", "main", "HEAD")
    result = placed.run(target="engine", expect=1)
    assert (result["verdict"], result["closed"]) == ("pass", [])

    MOVES["url"](placed)
    assert placed.guard() == []
    MOVES["owner"](placed)
    assert placed.guard() == ["needs-revision"]


def test_a_move_does_not_undo_an_approval_and_adds_nothing_to_it(placed):
    placed.set_target("tiny", "served", limits={"drift": 0.2})
    placed.approve(placed.revise())
    MOVES["url"](placed)
    assert placed.guard() == []
    placed.set_target("tiny", "served", limits={"drift": 0.3})
    assert placed.guard() == ["needs-revision"]


def test_a_rejected_move_stays_blocked(placed):
    MOVES["url"](placed)
    placed.reject(placed.revise())
    assert placed.guard() == ["rejected"]
