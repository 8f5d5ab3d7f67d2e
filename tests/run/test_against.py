"""`run --against` and `run --bisect`."""

import subprocess
import sys

import pytest


@pytest.fixture
def built(team):
    """A target whose dump is made by a build step from a committed source."""
    team.write(".gitignore", "build/\n")
    script = "import os, shutil; os.makedirs('build', exist_ok=True); shutil.copy('out/ids.json', 'build')"
    team.set_target("tiny", "dump", path="build/ids.json", build=[sys.executable, "-c", script])
    return team


@pytest.mark.parametrize(
    ("before", "after", "conclusion"),
    [(2, 2, "predates"), (1, 2, "differs"), (None, 2, "introduced"), (2, None, "fixed"), (None, None, "passes")],
)
def test_against_says_whether_a_failure_predates_the_change(built, before, after, conclusion):
    built.dump(before)
    built.commit()
    built.dump(after)
    built.write("build/ids.json", built.read("out/ids.json"))

    result = built.run("--against", "HEAD", "--no-record", expect=0 if after is None else 1)

    assert result["baseline"]["conclusion"] == conclusion
    assert built.status("tiny") == ("passing" if after is None else "failing")
    assert built.receipt(result["baseline"]["receipt"])["source"].get("dirty") is False
    assert len(built.git("worktree", "list").splitlines()) == 1


def test_a_target_that_is_newer_than_the_commit_is_still_run_there(team):
    team.set_target("tiny", "new", engine="file", path="out/ids.json")
    team.dump(wrong_at=1)
    assert "the failure came with the change" in team.parity("run", "tiny", "--target", "new", "--against", "main").out


def test_a_baseline_that_cannot_be_built_concludes_nothing(team):
    team.write("compiler", "only on this branch")
    team.set_target("tiny", "dump", build=["sh", "-c", "test -e compiler || { echo no compiler; false; }"])
    baseline = team.run("--against", "main", expect=0)["baseline"]
    assert baseline["conclusion"] == "unknown" and "no compiler" in baseline["reason"]
    assert "unknown commit" in team.parity("run", "tiny", "--against", "absent", expect=2).err


def test_git_bisect_skips_what_cannot_run_and_finds_the_culprit(built):
    good = built.commit()
    built.commit()
    built.git("rm", "-q", "out/ids.json")
    built.commit("Break the build")
    built.run("--bisect", expect=125)
    built.dump()
    built.commit()
    built.dump(wrong_at=2)
    culprit = built.commit("Break the engine")
    built.git("bisect", "start", built.commit(), good)

    command = ["git", "bisect", "run", sys.executable, "-m", "parity", "run", "tiny", "--target", "dump", "--bisect"]
    done = subprocess.run(command, cwd=built.root, capture_output=True, text=True)

    assert f"{culprit} is the first bad commit" in done.stdout
    assert built.git("status", "--porcelain") == "" and built.status("tiny") == "not-run"
