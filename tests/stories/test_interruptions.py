"""A command that is killed at any write, or runs beside another, loses nothing."""

import itertools
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.project import Project

KILL_AT_WRITE = """
import itertools, os, signal, sys
from parity.cli import main

writes, fatal = itertools.count(), int(sys.argv.pop(1))

def watch(event, arguments):
    if event == "os.rename" and "__pycache__" not in str(arguments[0]) and next(writes) == fatal:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(watch)
main()
"""


def failing_run(team):
    team.dump(wrong_at=2)
    team.land()
    return ["run", "tiny", "--target", "dump"], lambda copy: len(copy.findings("tiny")) == 1


def closing_run(team):
    team.reviewed("product")
    team.dump()
    return ["run", "tiny", "--target", "dump"], lambda copy: copy.status("tiny") == "passing"


def diagnosis(team):
    finding = team.fail()
    arguments = ["diagnose", finding, "--cause", "product", "--summary", "x", "--key", team.keys["owner"]]
    return arguments, lambda copy: copy.approve(finding)


def proposal(team):
    arguments = ["golden", "propose", "tiny", "--target", "dump", "--reason", "x", "--key", team.keys["owner"]]
    return arguments, lambda copy: copy.approve(copy.parity("status", "--json").json["waiting"][0])


def approval_of_an_oracle(team):
    team.replace("specs/prompts/tiny/prompts.jsonl", "France", "Spain")
    arguments = ["review", team.propose(), "--approve", "--key", team.keys["reviewer"]]
    return arguments, lambda copy: "Spain" in copy.read("goldens/tiny/oracle.json")


def discarding(team):
    return ["discard", team.fail()], lambda copy: copy.findings("tiny") == []


@pytest.mark.parametrize("prepare", [failing_run, closing_run, diagnosis, proposal, approval_of_an_oracle, discarding])
def test_a_killed_command_is_finished_by_running_it_again(team, tmp_path, prepare):
    arguments, finished = prepare(team)
    records = team.files("findings")
    for fatal in itertools.count():
        copy = team.at(team.copy(tmp_path / str(fatal)).root)
        argv = [sys.executable, "-c", KILL_AT_WRITE, *map(str, [fatal, *arguments])]
        if subprocess.run(argv, cwd=copy.root, capture_output=True).returncode != -signal.SIGKILL:
            break
        assert copy.parity("status").status in (0, 1)
        assert records.items() <= copy.files("findings").items()
        assert copy.parity(*arguments).status in (0, 1)
        assert finished(copy) and copy.guard() == []
        assert ".partial" not in copy.git("status", "--porcelain", "--untracked-files=all")
    assert fatal > 0


def test_an_interrupted_add_leaves_no_row_and_can_be_repeated(empty, tiny_model, tmp_path, monkeypatch):
    arguments = ("add", "new", "--model", tiny_model, "--tokens", 1, "--prompts", empty.write("prompts.txt", "a"))
    replace = Path.replace

    def full_disk(path, destination):
        if Path(destination).name == "new.toml":
            raise OSError(28, "No space left on device", str(destination))
        return replace(path, destination)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", full_disk)
        assert "No space left" in empty.parity(*arguments, expect=2).err
    assert empty.parity("status", "--json", expect=0).json["rows"] == []
    empty.parity(*arguments, expect=0)
    assert Project(empty.root).status("new") == "not-run"


def test_repeating_a_killed_add_removes_its_half_written_files(empty, tiny_model):
    folders = ("models", "specs", "specs/prompts/new", "goldens/new")
    left = [empty.write(f"{folder}/.0123456789ab.partial", "half") for folder in folders]
    in_use = empty.write("goldens/other/.0123456789ab.partial", "half")
    empty.parity("add", "new", "--model", tiny_model, "--tokens", 1, "--prompts", empty.write("p.txt", "a"), expect=0)
    assert in_use.exists() and not any(path.exists() for path in left)


def test_runs_side_by_side_keep_every_receipt_and_open_one_finding(team):
    team.dump(wrong_at=2)
    team.land()
    commands = [("run", "tiny", "--target", "dump")] * 4 + [("status",)] * 2
    processes = [team.spawn(*arguments) for arguments in commands]
    progress = re.compile(r"(?m)^.* \(\d+ s\)\n")  # a busy machine makes a step slow enough to be named
    assert [progress.sub("", process.communicate()[1]) for process in processes] == [""] * 6
    assert len(team.parity("history", "tiny", "--json").json["runs"]) == 4
    assert len(team.findings("tiny")) == 1 and team.guard() == []
