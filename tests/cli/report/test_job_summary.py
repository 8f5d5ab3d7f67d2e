"""What `run` and `guard` show in GitHub Actions."""

import pytest

from parity.store.host import actions


@pytest.fixture
def summary(tmp_path, monkeypatch):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(path := tmp_path / "summary.md"))
    return path


def test_a_run_lists_every_failure_although_github_shows_ten_annotations(team, summary):
    for number in range(11):
        team.set_target("tiny", f"copy-{number}", engine="file", path="out/ids.json", backend="rocm")
    team.dump(wrong_at=2)
    done = team.parity("run", "--all", "--backend", "rocm", "--no-record", expect=1)
    assert done.out.count("::error file=models/tiny.toml,title=parity%3A tiny copy-") == 11
    assert summary.read_text().startswith("## parity run: 0 passed, 11 failed")
    assert summary.read_text().count("❌ fail") == 11 and "position 2" in summary.read_text()


def test_a_known_failure_is_listed_as_a_failure_and_is_no_error(team, summary):
    team.fail()
    summary.unlink()
    done = team.parity("run", "tiny", "--target", "dump", "--allow-known", expect=0)
    assert "::error" not in done.out and "❌ fail" in summary.read_text() and "known failure" in summary.read_text()


def test_a_target_that_did_not_run_gets_no_tick_and_its_text_stays_text(team, summary):
    team.set_target("tiny", "dump", path="a|b<img src=x>.json")
    done = team.parity("run", "tiny", "--target", "dump", "--json", expect=3)
    assert done.result["verdict"] == "not-run" and "::error" in done.err
    assert "✅" not in summary.read_text() and "a&#124;b&#60;img" in summary.read_text()


def test_a_summary_is_cut_to_what_github_accepts(summary):
    for _ in range(3):
        actions.write_summary("é line\n" * 100_000)
    assert summary.stat().st_size <= actions.SUMMARY_LIMIT and "é line\n\nThe rest is cut" in summary.read_text()


def test_a_summary_that_cannot_be_written_changes_no_verdict(team, summary):
    summary.mkdir()
    assert "cannot write the job summary" in team.parity("run", "tiny", "--target", "dump", expect=0).err
