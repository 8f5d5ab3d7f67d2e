"""A finding closes only after so many passes that luck is unlikely, and is never lost."""

import pytest

from parity.review.log import events
from tests.support.deployer import FLAKY, Deployer
from tests.support.developer import TARGET
from tests.support.fake_server import serving
from tests.support.team import ROW


@pytest.fixture
def deployer(team):
    return Deployer(team, "package")


def next_step(team):
    [step] = team.parity("status", ROW, "--json").json["rows"][0]["next"]
    return step


def runs(team):
    return len(team.parity("history", ROW, "--json").json["runs"])


@pytest.mark.parametrize("times_run", [1, 4])
@pytest.mark.parametrize("cause", ["product", "environment"])
def test_an_edit_of_the_readme_and_a_lucky_pass_close_nothing(deployer, times_run, cause):
    deployer.play([f"deploy {FLAKY}", *["run"] * times_run, f"review {cause}", "edit_readme"])
    result = deployer.run()
    assert (result["verdict"], result["closed"]) == ("fail", []) and next_step(deployer.team)["flaky"]


def test_a_flaky_finding_says_how_many_passes_it_needs_and_one_command_runs_them(deployer, tmp_path):
    team = deployer.play([f"deploy {FLAKY}", "run", "run", "review", "commit"]).team
    assert "flaky: 1 of 2 tries failed, so it closes after 22 passing runs in a row" in team.parity("status").out
    assert next_step(team.clone(tmp_path / "clone"))["passes_to_close"] == 22
    deployer.deploy("none")
    done = team.parity(*next_step(team)["command"].split()[1:], expect=0)
    assert "takes 21 more passes" in done.err and "closed finding" in done.out and runs(team) == 2 + 22


def test_the_passes_before_a_failure_count_toward_its_rate(deployer):
    deployer.deploy(FLAKY)
    (deployer.team.root.with_name("starts")).write_text("...")
    step = next_step(deployer.play(["run"] * 3).team)
    assert (step["failures"], step["tries"], step["flaky"]) == (1, 3, True)


def test_a_failure_that_comes_and_goes_with_each_edit_is_not_steady(deployer):
    deployer.play(["deploy wrong-token-2", "run", "deploy none", "run", "deploy wrong-token-2", "run"])
    step = next_step(deployer.team)
    assert (step["failures"], step["tries"], step["flaky"], step["passes_to_close"]) == (2, 3, False, 11)


def test_a_pass_that_is_older_than_the_failure_shows_nothing(team, tmp_path):
    team.run("--export", tmp_path / "receipts", expect=0)
    clone = team.clone(tmp_path / "clone")
    clone.fail()
    clone.parity("ingest", tmp_path / "receipts")
    assert clone.run("--allow-known", expect=0)["failure"] == "known"


def test_repeats_in_one_lucky_start_count_once(deployer):
    deployer.play([f"deploy {FLAKY}", "run --repeat 20", "review", "edit_readme"])
    assert deployer.run("--repeat", 60)["closed"] == []


def test_a_steady_failure_closes_with_one_pass_of_other_code(deployer):
    deployer.play(["deploy wrong-token-2", "run", "review", "deploy none"])
    assert deployer.run()["closed"] and runs(deployer.team) == 2


def test_a_fixed_server_that_reports_the_same_version_closes_its_finding(team, tiny_model):
    def spoil(body, reply):
        reply["choices"][0]["token_ids"][0] ^= 1

    with serving("vllm", tiny_model) as server:
        team.set_target(ROW, TARGET, engine="vllm", url=server.url, logprobs=False, score=False, reprompts=0)
        team.commit()
        server.hooks["/v1/completions"] = spoil
        findings = {team.run(target=TARGET, expect=1)["finding"] for _ in range(5)}
        team.approve(team.diagnose(*findings, "product"))
        server.hooks.clear()
        assert team.run(target=TARGET, expect=0)["closed"] == [*findings] and runs(team) == 5 + 4


def test_a_finding_outlives_git_clean_until_it_is_discarded(deployer):
    team = deployer.play(["deploy wrong-token-2", "run"]).team
    [finding], written = team.findings(ROW), team.files("findings")
    deployer.play(["clean", "deploy none"])
    assert team.findings(ROW) == [finding] and deployer.run()["row_status"] == "failing"
    assert written.items() <= team.files("findings").items()
    deployer.clean()
    assert team.status(ROW, TARGET) == "failing"
    team.parity("discard", finding, expect=0)
    assert team.status(ROW, TARGET) == "passing"


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_finding_outlives_a_save_that_fails_or_is_cut_off(deployer, monkeypatch, error):
    team, write_receipts = deployer.team, events.write_receipts

    def fail_in_the_checkout(workspace, *arguments):
        if workspace.root == team.root:
            raise error
        write_receipts(workspace, *arguments)

    deployer.deploy("wrong-token-2")
    with monkeypatch.context() as patch:
        patch.setattr(events, "write_receipts", fail_in_the_checkout)
        assert team.parity("run", ROW, "--target", TARGET).status != 0
    deployer.deploy("none")
    assert deployer.run()["verdict"] == "pass" and team.status(ROW, TARGET) == "failing"


def test_a_finding_that_is_committed_on_another_branch_stays_there(team):
    team.fail()
    team.commit()
    team.git("checkout", "-q", "main")
    team.run(expect=0)
    assert team.status(ROW, "dump") == "passing"
