"""`parity compare` calls two runs' outputs the same only where it has compared some, and says which."""

import sys

import pytest


@pytest.fixture(scope="module")
def runs(project_template, tmp_path_factory):
    """A project whose row has the cases `prompts` and `more`, and its receipts by name."""
    project = project_template.copy(tmp_path_factory.mktemp("compare") / "project")
    project.write("specs/prompts/tiny/more.jsonl", '{"text": "Another"}\n')
    table = '\n[cases.more]\nprompts = "specs/prompts/tiny/more.jsonl"\ntokens = 8\n'
    project.write("models/tiny.toml", project.read("models/tiny.toml") + table)
    project.git("rm", "-rq", "goldens/tiny")
    project.parity("golden", "capture", "tiny", expect=0)
    project.set_target("tiny", "dead", engine="command", command=[sys.executable, "-c", "input(); exit(1)"])
    asked = {"whole": ["cpu"], "prompts": ["cpu", "--case", "prompts"], "more": ["cpu", "--case", "more"]}
    receipts = {
        name: project.parity("run", "tiny", "--no-record", "--json", "--target", *flags).result["receipt"]
        for name, flags in (asked | {"dead": ["dead"]}).items()
    }
    return project, receipts


def compare(runs, first, second):
    project, receipts = runs
    arguments = ("compare", receipts[first], receipts[second])
    return project.parity(*arguments, expect=0).out, project.parity(*arguments, "--json", expect=0).json


@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ("prompts", "more", "the two runs share no prompt"),
        ("whole", "dead", "the second run has no output"),
        ("dead", "whole", "the first run has no output"),
        ("dead", "dead", "neither run has any output"),
    ],
)
def test_runs_with_nothing_to_compare_are_not_called_the_same(runs, first, second, reason):
    text, told = compare(runs, first, second)
    assert f"outputs: not comparable, as {reason}" in text and "bit for bit" not in text
    assert (told["outputs"], told["not_comparable"], told["prompts"]["compared"]) == (None, reason, [])


def test_prompts_that_only_one_run_answered_are_named(runs):
    text, told = compare(runs, "more", "whole")
    assert "the 1 prompt that both ran" in text and "3 prompts that only the second run answered (0, 1, 2)" in text
    assert told["prompts"] == {"compared": [3], "only_first": [], "only_second": [0, 1, 2]}


def test_the_same_outputs_are_called_the_same(runs):
    text, told = compare(runs, "whole", "whole")
    assert "bit for bit, on the 4 prompts that both ran\n" in text and "not compared" not in text
    assert (told["outputs"], told["not_comparable"]) == ([], None)
