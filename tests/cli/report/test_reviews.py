"""A review leads with what matters, in the terminal, in a job summary and in the HTML report."""

import json

import pytest

from parity.review.diff.changes import Setting

PROMPTS = "specs/prompts/tiny/prompts.jsonl"
LOOSE = {"engine": "file", "dtype": "bfloat16", "limits": {"drift": 0.45}}


@pytest.mark.parametrize(
    ("name", "strict", "loose"),
    [
        ("limits.drift", 0.1, 0.2),
        ("gate", "exact", "calibrated"),
        ("dtype", "float32", "bfloat16"),
        ("logprobs", None, False),
        ("cases", ["a", "b"], ["a"]),
        ("cases", None, ["a"]),
        ("required", True, None),
        ("timeout", None, 900.0),
        ("attention_sums", "float32", "float16"),
        ("gate.atol", 0.01, 0.1),
        ("gate.within", 0.999, 0.9),
    ],
)
def test_a_setting_is_looser_one_way_only(name, strict, loose):
    assert Setting(name, strict, loose).is_loosened and not Setting(name, loose, strict).is_loosened


def test_loosened_limits_come_first_and_an_approval_repeats_only_the_summary(team):
    team.set_target("tiny", "cpu", batch_size=2)
    team.set_target("tiny", "dump", gate="calibrated")
    shown = team.parity("review", revision := team.revise()).out
    loosened = shown.index('LOOSENED: tiny/dump gate: (not set) -> "calibrated"')
    assert loosened < shown.index("the target tiny/dump was changed") < shown.index("the target tiny/cpu was changed")
    approved = team.parity("review", revision, "--approve", "--key", team.keys["reviewer"], expect=0).out
    assert "LOOSENED" in approved and "batch_size" not in approved


def test_the_widest_move_away_from_the_oracle_comes_first(team):
    for name in ("same", "wide"):
        team.set_target("tiny", name, **LOOSE, path=f"out/{name}.json")
    team.write("out/same.json", json.dumps(ids := team.oracle_ids("tiny")))
    ids[0][3] += 1
    team.write("out/wide.json", json.dumps(ids))
    shown = team.parity("review", team.propose("--target", "same", "--target", "wide")).out
    assert "0 toward the oracle, 1 away from it" in shown
    assert shown.index("SUSPICIOUS") < shown.index("anchor of tiny/wide") < shown.index("anchor of tiny/same")


def test_a_revision_shows_the_failure_that_it_would_end(team):
    finding = team.fail(wrong_at=2)
    team.land()
    team.remove_target("tiny", "dump")
    shown = team.parity("review", team.revise("--finding", finding)).out
    assert "closes it as retired. tiny dump fails with prompt 0, position 2: expected" in shown


def test_a_new_prompt_is_shown_whole_and_as_text_in_every_report(team, tmp_path, monkeypatch):
    text = "Its own beginning, <b>bold</b> | @someone, and then more words than fit in the context of a divergence"
    team.write(PROMPTS, team.read(PROMPTS) + json.dumps({"text": text}) + "\n")
    team.set_target("tiny", "dump", gate="calibrated")
    assert f'+ prompt "{text}", continued by' in team.parity("review", team.propose()).out
    team.revise()

    team.parity("report", "--html", page := tmp_path / "report.html")
    html = page.read_text()
    assert "Its own beginning, &lt;b&gt;" in html and "<b>bold" not in html
    assert '<th scope="col">Old</th><th scope="col">New</th>' in html and "LOOSENED" in html

    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary := tmp_path / "summary.md"))
    team.parity("guard", "--base", "main", expect=1)
    markdown = summary.read_text()
    assert "Its own beginning" in markdown and "<b>" not in markdown and " | @" not in markdown
    assert "| What | Old | New | Note |" in markdown and "LOOSENED" in markdown
