"""A new executor, or a new kind of row, is one module and one line that registers it. This file is that module."""

import json

import pytest

from parity.run.executor import EXECUTORS, Executor
from parity.run.executors.local import LocalExecutor
from parity.store.records.job import Measurement
from parity.store.records.judgement import Judgement, Problem
from parity.store.records.receipt import Identity
from parity.store.workspace.row_kind import ROW_KINDS, RowKind

ROW = """
kind = "greeting"

[options]
expected = "hello"

[targets.cpu]
engine = "text"
backend = "cpu"
dtype = "text"
"""


class LoggingExecutor(Executor):
    def run(self, job):
        job.workspace.write(f".parity/{self.argument}", str(job).encode())
        return LocalExecutor().run(job)


class GreetingRow(RowKind):
    def measure(self, job):
        said = job.workspace.read("greeting.txt").decode()
        problems = [] if said == job.row.options["expected"] else [Problem("greeting", f"it says {said}")]
        return Measurement(Identity("any", runtime={"said": said}), Judgement("contract", "reference", [], problems))

    def why_receipt_is_invalid(self, job, receipt):
        is_right = receipt.identity.runtime["said"] == job.row.options["expected"]
        return None if is_right == (receipt.verdict == "pass") else "its greeting does not bear out its verdict"


def test_a_new_executor_runs_the_jobs(team, monkeypatch):
    monkeypatch.setitem(EXECUTORS, "logging", f"{__name__}:LoggingExecutor")
    assert team.run("--executor", "logging:seen", expect=0)["verdict"] == "pass"
    assert team.read(".parity/seen") == "tiny dump"


@pytest.mark.parametrize(
    ("name", "words"),
    [("proces", "Did you mean 'process'"), ("process:x", "number of jobs"), ("container", "--runtime")],
)
def test_an_executor_that_cannot_be_used_says_why(team, name, words):
    assert words in team.parity("run", "tiny", "--target", "dump", "--executor", name, expect=2).err


def test_a_new_kind_of_row_is_run_guarded_reviewed_and_reported(team, monkeypatch, tmp_path):
    team.write("models/hello.toml", ROW)
    assert "unknown kind of row 'greeting'" in team.parity("run", "hello", expect=2).err
    monkeypatch.setitem(ROW_KINDS, "greeting", f"{__name__}:GreetingRow")
    team.write("greeting.txt", "hello")
    team.land()
    team.parity("run", "hello", "--export", tmp_path / "receipts", expect=0)
    assert team.status("hello") == "passing"

    forged = json.loads(next((tmp_path / "receipts/pass").iterdir()).read_text())
    forged["identity"]["runtime"]["said"] = "goodbye"
    (tmp_path / "forged.json").write_text(json.dumps(forged))
    assert "does not bear out" in team.parity("ingest", tmp_path / "forged.json", expect=2).err

    team.write("greeting.txt", "goodbye")
    assert team.status("hello") == "stale"
    finding = team.parity("run", "hello", "--json", expect=1).result["finding"]
    assert "it says goodbye" in team.parity("report", "--html", "-", expect=0).out
    team.approve(team.diagnose(finding, "product"))
    team.write("greeting.txt", "hello")
    assert team.parity("run", "hello", "--json", expect=0).result["closed"] == [finding]

    team.replace("models/hello.toml", "hello", "goodbye")
    assert team.guard() == ["needs-revision"]
