"""--resume reuses what is finished and still true, and nothing else."""

import json
import time

import pytest

from parity.store.host import sdk
from tests.support.kernels import add_tasks
from tests.support.team import ROW

IMAGE = f"example.org/engine@sha256:{'1' * 64}"


def resume(project, *flags, expect=0):
    """For each job, True if it was reused, and otherwise why not."""
    results = project.parity("run", "--all", "--backend", "cpu", "--resume", "--json", *flags, expect=expect).json
    return [result["historical"] or result["not_reused"] for result in results["results"]]


def started(project):
    return project.read(".parity/started").split() if (project.root / ".parity/started").exists() else []


def test_a_set_that_is_killed_part_way_resumes_with_nothing_lost(jobs):
    hold = jobs.write(".parity/hold-two", "")
    with jobs.spawn("run", "--all") as process:
        while "two" not in started(jobs):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.kill()
    hold.unlink()
    done = jobs.parity("run", "--all", "--resume", expect=0)
    assert started(jobs) == ["one", "two", "two", "three"]
    assert "historical: it ran" in done.out.splitlines()[0]
    assert "not resumed: it has no finished run here" in done.out
    assert "2 fresh, 1 historical, 0 not run" in done.out
    assert len(list((jobs.root / ".parity/receipts").glob("*.json"))) == 3
    assert resume(jobs) == [True] * 3


def test_without_the_flag_everything_runs(jobs):
    resume(jobs)
    assert jobs.parity("run", "--all", "--json", expect=0).json["counts"] == {"fresh": 3, "historical": 0, "not_run": 0}


def test_a_failure_is_reused_as_a_failure_and_a_job_that_could_not_run_is_tried_again(jobs):
    jobs.write("engine/answers.json", "{}")
    jobs.set_target(ROW, "three", command=["./absent"])
    resume(jobs, expect=1)
    done = jobs.parity("run", "--all", "--resume", "--json", expect=1).json
    assert done["counts"] == {"fresh": 0, "historical": 2, "not_run": 1}
    assert [result["verdict"] for result in done["results"]] == ["fail", "fail", "not-run"]


def test_a_changed_target_touches_only_itself(jobs):
    resume(jobs)
    jobs.set_target(ROW, "two", batch_size=1)
    assert resume(jobs) == [True, "its target changed", True]


def test_committing_changes_nothing_and_editing_the_source_everything(jobs):
    jobs.write("engine/notes.c", "old")
    resume(jobs)
    jobs.commit()
    assert resume(jobs) == [True] * 3
    jobs.write("engine/notes.c", "new")
    assert resume(jobs) == ["the source tree changed"] * 3


def test_a_rebuilt_executable_that_git_ignores_is_noticed(jobs, programs):
    source = "import runpy; runpy.run_path('engine/main.py')\n"
    programs("my-engine", source)
    jobs.set_target(ROW, "one", command=["my-engine", "one"])
    resume(jobs)
    programs("my-engine", source + "# rebuilt\n")
    assert resume(jobs) == ["its executable changed", True, True]


def test_a_new_digest_touches_only_the_jobs_that_it_pins(jobs):
    jobs.write("specs/runtimes.toml", f'[runtimes.mine]\nimage = "{IMAGE}"\nbackend = "cpu"\n')
    jobs.set_target(ROW, "one", runtime="mine")
    resume(jobs)
    jobs.replace("specs/runtimes.toml", "1" * 64, "2" * 64)
    assert resume(jobs) == ["the image changed", True, True]


@pytest.mark.parametrize("what", ["the image", "the environment", "the installed software", "the options"])
def test_another_runtime_starts_afresh(jobs, monkeypatch, what):
    resume(jobs)
    {
        "the image": lambda: monkeypatch.setenv("PARITY_IMAGE", IMAGE),
        "the environment": lambda: monkeypatch.setenv("MKL_CBWR", "COMPATIBLE"),
        "the installed software": lambda: monkeypatch.setattr(sdk, "installed", lambda: ["torch-9"]),
        "the options": lambda: None,
    }[what]()
    assert resume(jobs, *["--repeat", "2"] * (what == "the options")) == [f"{what} changed"] * 3


def test_a_damaged_record_or_receipt_is_run_again(jobs):
    resume(jobs)
    jobs.write(".parity/jobs/finished/tiny/one.json", '{"format": 1, "rece')
    receipt = json.loads(jobs.read(".parity/jobs/finished/tiny/two.json"))["receipt"]
    jobs.replace(f".parity/receipts/{receipt}.json", '"two"', '"one"')
    assert resume(jobs) == ["its last result is missing or damaged"] * 2 + [True]


def test_a_dump_is_always_read_again(team):
    team.run(expect=0)
    assert "nothing shows" in team.run("--resume", expect=0)["not_reused"]


def test_a_kernel_is_reused_until_one_of_its_own_sources_changes(jobs, monkeypatch):
    add_tasks(jobs, monkeypatch, "hgemm", "mla-decode")
    resume(jobs)
    jobs.write("specs/kernels/hgemm/candidate.py", jobs.read("specs/kernels/hgemm/candidate.py") + "# tuned\n")
    assert resume(jobs) == ["candidate has changed", True, True, True, True]
    jobs.write("engine/notes.c", "new")
    assert resume(jobs)[:3] == [True, True, "the source tree changed"]
