"""A role that dies or disappears has failed, and a later "cannot run" erases no failure."""

import pytest

from parity.errors import CannotRun
from parity.kernels import roles, tools
from parity.kernels.files import read_contract
from tests.kernels.test_rows import DROPS_TERMS, FOLDER, run
from tests.support.kernels import PROJECT, trial

FIRST, SECOND, *_ = read_contract(PROJECT, "hgemm").small
RUNS_OUT = """
import torch

calls, shapes = [], []

def run(out, a, b):
    calls.append(None)
    shapes.append(out.shape)
    if {stops}:
        raise torch.OutOfMemoryError("out of memory")
    out.copy_(a.float() @ b.float().T * {factor})
"""


def test_a_failure_in_the_first_case_outlasts_a_second_that_cannot_run(hgemm):
    hgemm.write("apart.py", RUNS_OUT.format(stops="out.shape != shapes[0]", factor=2))
    result = run(hgemm, "--candidate", "apart.py", expect=1)
    assert (result["cases"][FIRST], result["cases"][SECOND]) == ("fail", "not-run")
    assert "too little free memory" in result["labels"][-1]
    hgemm.write("apart.py", RUNS_OUT.format(stops="out.shape != shapes[0]", factor=1))
    result = run(hgemm, "--candidate", "apart.py", expect=3)
    assert result["receipt"] is None and "too little free memory" in result["reason"]


def test_a_failure_outlasts_a_later_repeat_that_cannot_run(tmp_path):
    (file := tmp_path / "kernel.py").write_text(RUNS_OUT.format(stops="len(calls) > 2", factor=2))
    assert {problem.code for problem in trial("run", file=file, repeat=5)[0]} == {"error"}
    file.write_text(RUNS_OUT.format(stops="len(calls) > 2", factor=1))
    with pytest.raises(CannotRun, match="too little free memory"):
        trial("run", file=file, repeat=5)


def test_a_failed_baseline_outlasts_a_candidate_that_cannot_run(hgemm):
    hgemm.write(f"{FOLDER}/candidate.py", RUNS_OUT.format(stops="True", factor=1))
    assert run(hgemm, expect=3)["receipt"] is None
    hgemm.write(f"{FOLDER}/baseline.py", DROPS_TERMS)
    assert run(hgemm, expect=1)["problems"][0]["message"].startswith("baseline")


def test_a_failure_outlasts_a_tool_that_cannot_run(hgemm, monkeypatch):
    def cannot_run(*_):
        raise CannotRun("no shell")

    monkeypatch.setattr(tools, "run_logged", cannot_run)
    tool = '[tools.checker]\nbackend = "cpu"\nfinding = "bug"\nsafe = ["true"]\nbug = ["echo", "bug"]\n'
    hgemm.write("specs/kernels/tools.toml", tool)
    assert "no shell" in run(hgemm, "--tool", "checker", expect=3)["labels"][-1]
    hgemm.write(f"{FOLDER}/candidate.py", DROPS_TERMS)
    assert run(hgemm, "--tool", "checker", expect=1)["verdict"] == "fail"


def test_a_harness_that_dies_while_it_starts_has_failed(hgemm, monkeypatch):
    monkeypatch.setattr("parity.kernels.run.run_role", roles.run_role)
    monkeypatch.setattr(roles, "python_command", lambda _: ["sh", "-c", "kill -SEGV $$"])
    problem = run(hgemm, expect=1)["problems"][0]
    assert (problem["code"], "signal 11" in problem["message"]) == ("crash", True)


@pytest.mark.parametrize("evidence", ["git", "ledger"])
@pytest.mark.parametrize("stub", [False, True])
def test_a_tracked_candidate_that_is_deleted_or_stubbed_has_failed(hgemm, evidence, stub):
    task, candidate = "hgemm", f"{FOLDER}/candidate.py"
    if evidence == "ledger":
        task, candidate = "softmax", "specs/kernels/softmax/candidate.py"
        hgemm.parity("kernel", "new", task, expect=0)
        hgemm.commit()
        assert run(hgemm, task=task, expect=3)["verdict"] == "not-run"
        hgemm.write(candidate, "def run(out, x):\n    return x.softmax(1)\n")
        run(hgemm, task=task)
    (hgemm.root / candidate).unlink()
    if stub:
        hgemm.write(candidate, "def run(out, **inputs):\n    raise NotImplementedError\n")
    hgemm.commit()
    assert run(hgemm, "--allow-known", task=task, expect=1)["problems"][0]["code"] == "unimplemented"


def test_a_missing_helper_has_failed(hgemm):
    hgemm.write("apart.py", "import candidate_tiles\n")
    assert "candidate_tiles" in run(hgemm, "--candidate", "apart.py", expect=1)["problems"][0]["message"]


def test_a_missing_module_is_not_hidden_by_another_row_that_passes(hgemm):
    hgemm.parity("kernel", "new", "softmax", expect=0)
    hgemm.write("specs/kernels/softmax/candidate.py", "def run(out, x):\n    return x.softmax(1)\n")
    hgemm.parity("run", "--all", "--backend", "cpu", "--allow-known", expect=0)
    hgemm.write(f"{FOLDER}/candidate.py", "import renamed_module\n")
    assert "renamed_module" in hgemm.parity("run", "--all", "--backend", "cpu", "--allow-known", expect=3).err
