import subprocess
import sys

import pytest


@pytest.fixture
def team(team):
    for name in ("cpu", "cuda", "rocm", "cpu-bf16", "cuda-bf16", "rocm-bf16"):
        team.remove_target("tiny", name)
    team.set_target("tiny", "absent", engine="file", path="absent.json", backend="rocm")
    return team


def run_pytest(team, *arguments, expect):
    argv = [sys.executable, "-m", "pytest", "-v", "-p", "no:hypothesispytest", *arguments]
    done = subprocess.run(argv, cwd=team.root, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_each_target_is_a_test_beside_the_user_s_own(team):
    team.write("test_own.py", "def test_own(): pass")
    team.dump()
    shown = run_pytest(team, "--parity", expect=0)
    assert "models/tiny.toml::dump PASSED" in shown and "::absent SKIPPED" in shown and "2 passed, 1 skipped" in shown
    assert team.status("tiny", "dump") == "passing"


def test_could_not_run_is_never_green(team):
    assert "no target could run" in run_pytest(team, "--parity", "-k", "absent", expect=3)
    assert "no dump at" in run_pytest(team, "--parity", "--parity-target", "absent", expect=1)


def test_a_failure_stays_red_through_a_green_run_unless_it_is_allowed_as_known(team):
    team.dump(wrong_at=2)
    assert "position 2" in run_pytest(team, "--parity", "--parity-allow-known", expect=1)
    assert "1 xfailed" in run_pytest(team, "--parity", "--parity-allow-known", "-n", "1", expect=0)
    team.dump()
    assert "is open. Next: parity diagnose" in run_pytest(team, "--parity", expect=1)


def test_a_bad_row_is_an_error(team):
    team.write("models/broken.toml", "[")
    assert "not valid TOML" in run_pytest(team, "--parity", expect=2)


def test_other_runs_load_nothing(team):
    loaded = "{name for name in sys.modules if name.split('.')[0] in ('parity', 'numpy', 'torch', 'typer')}"
    allowed = {"parity", "parity.errors", "parity.pytest_plugin"}
    team.write("test_own.py", f"import sys\ndef test_own(): assert {loaded} == {allowed}")
    assert "1 passed" in run_pytest(team, expect=0)
