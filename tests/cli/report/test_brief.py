"""What a run prints without `--verbose`."""

import pytest
from msgspec.structs import replace

from parity.cli.report.result import ResultView
from parity.store.ledger import receipts
from parity.store.records.judgement import Check, Divergence, Judgement, Problem, PromptResult
from parity.store.workspace.root import Workspace
from tests.support.team import ROW, TARGET

RUN = ("run", ROW, "--target", TARGET)


@pytest.fixture
def lines_of(team):
    """A function from the parts of a failed judgement to the lines that are printed for it."""
    receipt = receipts.find(Workspace(team.root), team.run(expect=0)["receipt"]).receipt

    def lines(prompts, problems, checks=()):
        judgement = Judgement("calibrated", "oracle", prompts, problems, list(checks))
        return ResultView(replace(receipt, verdict="fail", judgement=judgement)).lines()

    return lines


def prompt(index, drift=None, diverges_at=None):
    divergences = [] if diverges_at is None else [Divergence(diverges_at, 1, 2)]
    return PromptResult(index, "short", 8, 8, divergences, drift)


def test_a_failure_gives_one_divergence_and_the_next_command_and_verbose_gives_the_rest(team):
    team.dump(ids=[[(token + 1) % 256 for token in ids] for ids in team.oracle_ids(ROW)])
    text = team.parity(*RUN, expect=1).out
    assert text.startswith("FAIL    tiny dump: the tokens differ from the oracle's in 3 of 3 prompts\n")
    assert text.count("expected") == 1 and "next: parity explain tiny --target dump" in text
    [finding] = team.findings(ROW)
    receipt = f".parity/receipts/{team.run()['receipt']}.json"
    for command in (RUN, ("reproduce", finding), ("ingest", receipt)):
        assert team.parity(*command, expect=1).out.count("expected") == 1
        assert team.parity(*command, "--verbose", expect=1).out.count("expected") == 3


def test_a_pass_keeps_its_labels_its_commit_and_what_it_would_have_caught(team):
    text = team.parity(*RUN, expect=0).out
    assert "IDs only" in text and team.git("rev-parse", "HEAD")[:10] in text and text.count("would have caught") == 1


def test_many_broken_limits_become_one_line_and_a_table_of_the_worst_prompts(lines_of):
    prompts = [prompt(index, drift=index / 10) for index in range(30)]
    problems = [Problem(code, "too much", "short", index) for index in range(30) for code in ("prompt-drift", "noise")]
    lines = lines_of(prompts, problems, [Check("noise", 2, 1, "prompt 3"), Check("prompt-drift", 9, 1, "prompt 29")])
    assert lines[0].endswith("the tokens match, but the log-probabilities drift too far from the oracle's")
    assert [line for line in lines if "too much" in line] == ["  prompt-drift (case short, prompt 29): too much"]
    assert [line.split()[0] for line in lines[-5:]] == ["29", "28", "27", "26", "25"] and len(lines) <= 10


def test_the_divergence_shown_is_one_that_failed_and_not_one_that_was_tolerated(lines_of):
    prompts = [prompt(0, 0.1, diverges_at=1), prompt(1, 0.01, diverges_at=6)]
    lines = lines_of(prompts, [Problem("gap", "too far", "short", 1, 6)], [Check("gap", 2, 1)])
    assert any(line.startswith("  first divergence: prompt 1 (short), position 6") for line in lines)


def test_a_crash_comes_first_and_its_log_cannot_pass_for_a_verdict(lines_of):
    problems = [Problem("divergence", "it differs", "short", 0, 1), Problem("crash", "it died:\nPASS    tiny dump")]
    lines = lines_of([prompt(0, diverges_at=1)], problems)
    assert lines[:2] == ["FAIL    tiny dump: crash: it died:", "    PASS    tiny dump"]


def test_a_wrong_token_comes_before_a_problem_that_does_not_explain_it(lines_of):
    problems = [Problem("no-logprobs", "there are none"), Problem("divergence", "it differs", "short", 0, 1)]
    lines = lines_of([prompt(0, diverges_at=1)], problems)
    assert lines[:2] == ["FAIL    tiny dump: the tokens differ from the oracle's", "  no-logprobs: there are none"]
