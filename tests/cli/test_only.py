"""A pass that exits 1 says why, and `--only` counts just the targets that ran."""

import tomllib

from testkit.project import Project
from tests.support.kernels import add_tasks
from tests.support.team import ROW, TARGET

ZEROS = "def run(out, a, b):\n    out.zero_()\n"


def test_a_pass_names_the_other_target_that_makes_it_exit_1(team):
    team.write("out/right.json", team.read("out/ids.json"))
    team.set_target(ROW, "right", engine="file", path="out/right.json")
    team.fail()
    last = team.parity("run", ROW, "--target", "right", expect=1).out.splitlines()[-1]
    assert f"another target is failing: {ROW} {TARGET}" in last and "--only" in last
    assert "exit status" not in team.parity("run", ROW, "--target", "right", "--only", expect=0).out
    assert team.run("--only", target="right", expect=0)["row_status"] == "failing"


def test_only_excuses_neither_a_failure_nor_an_open_finding_of_the_target_itself(team):
    team.dump(wrong_at=2)
    assert "exit status" not in team.parity("run", ROW, "--target", TARGET, "--only", expect=1).out
    team.dump()
    text = team.parity("run", ROW, "--target", TARGET, "--only", expect=1).out
    assert f"an earlier failure of {ROW} {TARGET} still stands" in text and "--only" not in text


def test_a_kernel_is_treated_alike(tmp_path, monkeypatch):
    project = add_tasks(Project.new(tmp_path / "project"), monkeypatch, "hgemm")
    project.set_target("hgemm", "second", **tomllib.loads(project.read("models/hgemm.toml"))["targets"]["cpu"])
    right = project.read(candidate := "specs/kernels/hgemm/candidate.py")
    project.write(candidate, ZEROS)
    failure = project.parity("kernel", "run", "hgemm", "--target", "second", expect=1).out
    assert "candidate" in failure.splitlines()[0] and "next: parity show" in failure
    project.write(candidate, right)
    command = ("kernel", "run", "hgemm", "--target", "cpu")
    assert "another target is failing: hgemm second" in project.parity(*command, expect=1).out
    project.parity(*command, "--only", expect=0)
    project.parity("forget", "hgemm", "--target", "second", expect=0)
    assert project.status("hgemm") == "passing"
