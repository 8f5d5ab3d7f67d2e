import shlex
import subprocess
import sys

import pytest

from testkit.models import save_tiny


def test_a_row_passes_only_on_the_targets_that_ran(team):
    assert team.status("tiny") == "not-run"
    team.run(expect=0)
    assert (team.status("tiny"), team.status("tiny", "cuda")) == ("passing", "not-run")
    shown = team.parity("status", expect=0).out
    assert "passing on 1 of 7 targets" in shown and "weights unverified" in shown


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda t, _: t.set_target("tiny", "dump", limits={"drift": 1.0}), "target"),
        (lambda t, _: t.replace("goldens/tiny/oracle.json", '"eos_ids": [256]', '"eos_ids": []'), "oracle"),
        (lambda t, _: next((t.root / "goldens/tiny").glob("*.safetensors")).write_bytes(b""), "oracle"),
        (lambda t, _: t.replace("specs/prompts/tiny/prompts.jsonl", "France", "Spain"), "prompts"),
        (lambda t, folder: t.parity("pin", "tiny", "--model", save_tiny(folder, seed=1), expect=0), "pin"),
    ],
)
def test_a_pass_goes_stale_when_what_it_rested_on_changes(team, tmp_path, edit, changed):
    team.run(expect=0)
    edit(team, tmp_path / "model")
    assert team.status("tiny") == "stale"
    assert f"changed since: {changed}" in team.parity("status", expect=0).out
    team.git("checkout", ".")
    assert team.status("tiny") == "passing"


def test_prose_and_other_targets_leave_a_pass_fresh(team):
    team.run(expect=0)
    team.set_target("tiny", "dump", description="Our engine")
    team.set_target("tiny", "cuda", batch_size=2)
    team.write("models/tiny.toml", "# a comment\r\n" + team.read("models/tiny.toml").replace("\n", "\r\n"))
    assert team.status("tiny") == "passing"


def test_an_unrecorded_failure_shows_until_the_next_pass(team):
    team.dump(wrong_at=0)
    assert team.run("--no-record", expect=1)["finding"] is None
    assert (team.status("tiny"), team.findings("tiny")) == ("failing", [])
    team.dump()
    team.run(expect=0)


def test_a_pass_of_some_cases_is_no_pass_of_the_target(team):
    team.write("specs/prompts/tiny/more.txt", "Another prompt\n")
    team.write(
        "models/tiny.toml",
        team.read("models/tiny.toml") + '\n[cases.more]\nprompts = "specs/prompts/tiny/more.txt"\ntokens = 2\n',
    )
    team.approve(team.propose())
    assert team.run("--case", "more", target="cpu", expect=0)["partial"]
    assert team.status("tiny", "cpu") == "not-run"


@pytest.mark.parametrize("cause", ["product", "artifact", "environment"])
def test_pasting_each_next_step_closes_a_finding(team, cause):
    def paste(by, *more, expect=0):
        [step] = team.parity("status", "--json", expect=1).json["rows"][0]["next"]
        assert step["command"] in team.parity("status").out
        team.git("config", "user.signingkey", team.keys[by])
        team.parity(*shlex.split(step["command"].replace("product", cause))[1:], *more, expect=expect)

    team.fail()
    paste("owner")
    paste("reviewer", "--reject")
    paste("owner")
    paste("reviewer", "--approve")
    team.dump()
    paste("owner")
    assert team.status("tiny") == "passing"


def test_a_removed_row_keeps_its_finding(team):
    team.fail()
    team.git("rm", "-rq", "models/tiny.toml", "goldens/tiny")
    assert "retire it" in team.parity("status", expect=1).out


@pytest.mark.parametrize("arguments", [["--help"], ["status"], ["history", "tiny"], ["guard", "--base", "main"]])
def test_reading_commands_load_no_model_library(team, arguments):
    team.fail()
    argv = [sys.executable, "-X", "importtime", "-m", "parity", *arguments]
    done = subprocess.run(argv, cwd=team.root, capture_output=True, text=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout and "typer" in imported and not {"torch", "transformers", "huggingface_hub"} & imported


def test_doctor_names_what_is_missing(team):
    team.set_target("tiny", "mine", engine="file", path="build/ids.json")
    team.write("models/broken.toml", "[")
    states = {check["name"]: check["state"] for check in team.parity("doctor", "--json", expect=0).json["checks"]}
    assert {
        "cpu": "ok",
        "row tiny": "ok",
        "target tiny mine": "missing",
        "row broken": "broken",
    }.items() <= states.items()
